import ast
import re
import shlex
from pathlib import Path

import pytest
from transformers import AutoModelForPreTraining

from mlm_recipe.cli import build_parser
from mlm_recipe.config.reference import keys_page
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


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_page_of_keys_is_current():
    assert (ROOT / "docs/keys.md").read_text(encoding="utf-8") == keys_page(), "run 'make docs'"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere_and_its_commands_parse(page):
    text = page.read_text(encoding="utf-8")
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8")) if anchor else []
        assert target.exists() and (
            not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
        )
    for line in re.findall(r"(?m)^(?:\.venv/bin/)?mlm-recipe (.*)", text.replace("\\\n", "")):
        assert build_parser().parse_known_args(shlex.split(line, comments=True))[1] == []


def test_the_python_example_runs(trained_tokenizers):
    trained_tokenizers["wordpiece"].save_pretrained("runs/quickstart")
    [example] = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(encoding="utf-8"), re.DOTALL
    )
    exec(example, {})
    assert type(AutoModelForPreTraining.from_pretrained(Path("runs/mine"))).__name__ == "BertForPreTraining"
