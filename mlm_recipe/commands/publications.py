"""What `report` and `push` print."""

import json
from collections.abc import Iterator

from mlm_recipe.api import publications
from mlm_recipe.commands.terminal import aligned
from mlm_recipe.config.command_options import PushOptions, ReportOptions


def report(runs: list[str], options: ReportOptions, as_json: bool) -> Iterator[str]:
    page = publications.report(*runs, **vars(options))
    yield json.dumps({"report": str(page)}) if as_json else f"The report is {page}"


def push(model: str, repo_id: str, options: PushOptions, as_json: bool) -> Iterator[str]:
    sent = publications.push(model, repo_id, **vars(options))
    if as_json:
        yield json.dumps(sent)
        return
    yield from aligned([[name, f"{size:,} bytes"] for name, size in sent["files"].items()])
    if sent["url"]:
        yield f"Uploaded to {sent['url']}"
    else:
        visibility = "public" if options.public else "private"
        yield f"These would go to the {visibility} repository {repo_id}. Nothing was sent."
