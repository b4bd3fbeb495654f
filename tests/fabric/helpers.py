import pytest

from prism import fabric
from tests.support import ROOT

EXAMPLES = ROOT / "examples" / "fabric"


def row(*rules, profile="wse2"):
    """A row of PEs with one rule each for the color `c`. None leaves a PE unpainted."""
    tiles = " ".join(f"paint(tile() c {rule})" if rule else "tile()" for rule in rules)
    return fabric.loads(f"let c = color()\nhstack({tiles})", profile=profile)


def rules(layout, color="c"):
    """The rules as text, by row and column."""
    x, y, width, height = layout.box
    return [
        [str(layout.rule((x + i, y + j), color) or "") for i in range(width)] for j in range(height)
    ]


def errors(text, **options):
    with pytest.raises(fabric.PaintError) as caught:
        fabric.loads(text, **options)
    return caught.value.diagnostics


def marked(diagnostic):
    """The text under the carets."""
    span = diagnostic.span
    return span.source.text[span.start : span.end]
