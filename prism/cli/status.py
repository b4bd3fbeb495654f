import json
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

import typer
from typer import Argument, Option
lazy from rich.console import Console
lazy from rich.table import Table

from prism.errors import printable
lazy from prism.cluster.channel import fetch, parse_address

app = typer.Typer()
Json = dict[str, Any]
_SAMPLE_SECONDS = 0.5  # rates need two looks, and ranks hash results only after the first
_OPERATIONS = 8


@app.command()
def status(
    address: Annotated[
        str, Argument(envvar="PRISM_MANAGER", help="The manager's address.")
    ] = "http://127.0.0.1:8080",
    as_json: Annotated[bool, Option("--json", help="Print what GET /status gives.")] = False,
    watch: Annotated[bool, Option("--watch", help="Keep it up to date until Ctrl-C.")] = False,
) -> None:
    """Show a running cluster: its tree, rates and loss, recent results and whom it waits for.

    The exit status is 1 if a switch is missing.
    """
    manager = parse_address(address)
    after = fetch(manager, "/status")
    with suppress(KeyboardInterrupt):
        while True:
            time.sleep(_SAMPLE_SECONDS * (1 + watch))
            before, after = after, fetch(manager, "/status")
            if as_json:
                print(json.dumps(after), flush=True)
            else:
                _show(before, after, clear=watch)
            if not watch:
                break
    raise typer.Exit(0 if after["health"]["ready"] else 1)


def _show(before: Json, after: Json, clear: bool) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 200

    def table(headings: list[str], rows: list[list[str]]) -> None:
        grid = Table(*headings, box=None, pad_edge=False)
        for row in rows:
            grid.add_row(*map(printable, row))
        console.print("", grid)

    if clear:
        console.clear()
    operations, seconds = after["operations"], after["uptime"] - before["uptime"]
    rate = max(0, operations["completed"] - before["operations"]["completed"]) / seconds
    missing = ", ".join(after["health"]["missing"])
    lines = [
        f"{after['topology']['link']} link, {f'missing {missing}' if missing else 'ready'}: "
        f"{operations['completed']:,} operations completed ({rate:,.1f} a second), "
        f"{operations['failed']:,} failed"
    ]
    for wait in operations["waiting"]:
        call = f"call {wait['call']} of {wait['group']}"
        lines.append(f"{call} has waited {wait['seconds']:.1f} s: {wait['reason']}")
    console.print("\n".join(map(printable, lines)), soft_wrap=True)
    table(["member", "state", "runs", "up", "down", "loss"], list(_members(before, after)))
    recent = [
        [row["group"], str(row["call"]), row["what"], row["error"] or row["sha256"] or "-"]
        for row in operations["recent"][:_OPERATIONS]
    ]
    if recent:
        table(["group", "call", "operation", "result (sha256)"], recent)
    drops = [
        [member, ", ".join(f"{count:,} {reason}" for reason, count in counts.items())]
        for member, counts in after["drops"].items()
    ]
    if drops:
        table(["member", "frames discarded"], drops)


def _members(before: Json, after: Json) -> Iterator[list[str]]:
    topology, seconds = after["topology"], after["uptime"] - before["uptime"]
    members = {each["name"]: each for each in topology["switches"] + topology["ranks"]}
    old, new = ({(row["from"], row["to"]): row for row in s["links"]} for s in (before, after))

    def growth(field: str, *links: tuple[str, str]) -> int:
        return sum(
            max(0, new.get(link, {}).get(field, 0) - old.get(link, {}).get(field, 0))
            for link in links
        )

    def rows(name: str, depth: int) -> Iterator[list[str]]:
        member = members[name]
        runs = member.get("groups") or [member.get("backend"), member.get("profile")]
        row = ["  " * depth + name, member["state"], ", ".join(filter(None, runs))]
        if parent := member["parent"]:
            both = (name, parent), (parent, name)
            row += [f"{growth('bytes', link) / seconds / 1e6:,.2f} MB/s" for link in both]
            kind = "lost" if growth("lost", *both) else "resent"
            share = growth(kind, *both) / (growth("frames", *both) or 1)
            row.append(f"{share:.1%} {kind}" if share else "none")
        yield row
        for child in member.get("children", ()):
            yield from rows(child, depth + 1)

    return rows(topology["switches"][0]["name"], 0)
