"""DeepSeek V3, R1 and V3.1: JSON between added tokens."""

from msgspec.structs import replace

from mlaserve.server.text.tools import GAP, NAME, Markup, ToolFormat

_BEGIN = "<｜tool▁call▁begin｜>"
_SEP = "<｜tool▁sep｜>"

# Both generations have the same tokens, so only a prompt can show that a checkpoint is the newer.
V31 = Markup(
    clue=rf"{_BEGIN}(?!function<)\w+{_SEP}",
    format=ToolFormat(
        open="<｜tool▁calls▁begin｜>",
        begin=_BEGIN,
        head="{name}" + _SEP,
        head_pattern=NAME + GAP + _SEP,
        end="<｜tool▁call▁end｜>",
        close="<｜tool▁calls▁end｜>",
    ),
)
V3 = Markup(
    clue=_SEP,
    format=replace(
        V31.format,
        head=f"function{_SEP}{{name}}\n```json\n",
        head_pattern=rf"function{_SEP}{GAP}{NAME}{GAP}(?:```json|(?:```{GAP})?(?P<next>\{{))",
        tail="\n```",
        between="\n",
    ),
)
