import ast
import re
from pathlib import Path

from transformers import AutoModelForPreTraining

from tests.helpers import ROOT

STAGES = [
    "messages",
    "files",
    "machine",
    "config",
    "corpus",
    "collation",
    "models",
    "training",
    "evaluation",
    "publishing",
    "commands",
    "cli",
    "__main__",
]


def test_imports_run_one_way():
    package, upward = ROOT / "mlm_recipe", []
    for path in set(package.rglob("*.py")) - {package / "__init__.py"}:
        allowed = STAGES[: STAGES.index(path.relative_to(package).parts[0].removesuffix(".py")) + 1]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            module = node.module if isinstance(node, ast.ImportFrom) else ""
            if module.startswith("mlm_recipe.") and module.split(".")[1] not in allowed:
                upward.append((path.name, module))
    assert upward == []


def test_the_python_example_runs(trained_tokenizers):
    trained_tokenizers["wordpiece"].save_pretrained("runs/quickstart")
    [example] = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(encoding="utf-8"), re.DOTALL
    )
    exec(example, {})
    assert type(AutoModelForPreTraining.from_pretrained(Path("runs/mine"))).__name__ == "BertForPreTraining"
