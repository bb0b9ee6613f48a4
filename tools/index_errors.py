"""Writes the index of messages in docs/reference/errors.md. Run `python tools/index_errors.py` after changing one."""

from __future__ import annotations

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from message_texts import VARIES, Message, Source

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/reference/errors.md"
MARKER = "<!-- tools/index_errors.py writes the rest of this page from the source. -->\n"


class Topic(NamedTuple):
    title: str
    files: str  # prefixes of paths in the package. The longest that matches a file decides its topic
    introduction: str


TOPICS = [
    Topic(
        "Starting a job",
        "__init__ _api/job _api/launch _api/pickling _torch _utils _transport/connect _transport/default_group",
        "See [launching a job](../how-to/launching.md) and [environment variables](environment.md).",
    ),
    Topic(
        "Models, gradients and steps",
        "_api/replica _engine _protocol _torch/cuda_graphs",
        "See [how gradients are synchronised](../concepts/gradient-sync.md), and [MismatchError](#mismatcherror).",
    ),
    Topic(
        "Weights and buffers that differ",
        "_engine/drift _engine/buffers _engine/diagnostics _engine/shared_rng",
        "See [DriftError](#drifterror), [what instep guarantees](../concepts/guarantees.md) and "
        "[reproducibility](../concepts/reproducibility.md).",
    ),
    Topic(
        "Batches, streams and samplers",
        "_data",
        "See [`Batches`](api.md#batches-and-microbatches) and [streams](../how-to/streams.md).",
    ),
    Topic(
        "The function of a part",
        "_parts _engine/running_loop",
        "See [what a part is](../concepts/parts.md) and [the sharp edges](../concepts/sharp-edges.md).",
    ),
    Topic("The same bits", "_parts/bitwise", "See [reproducibility](../concepts/reproducibility.md)."),
    Topic(
        "Out of memory, sharding and FSDP2",
        "_api/shard _engine/sharding _parts/auto_parts _parts/fsdp _parts/recompute",
        "See [when it does not fit in memory](../how-to/memory.md).",
    ),
    Topic(
        "Checkpoints",
        "_checkpoint _tensors _engine/save_blocker",
        "Most of these follow the words `rank 0 could not save …:`, `rank 0 could not load …:` or `rank 0 could not "
        "finish the last save, of …:`. See [checkpoints](../how-to/checkpoints.md) and "
        "[object storage](../how-to/object-storage.md).",
    ),
    Topic(
        "Gathers, sums and layers",
        "_api/collectives _nn",
        "See [the API reference](api.md#with-your-own-dataloader) and [your own loops](../how-to/custom-loops.md).",
    ),
    Topic(
        "Ranks that die or stall, and the network",
        "_transport _utils/long_waits",
        "See [PeerError](#peererror), [StallError](#stallerror) and [the network](../accelerators.md#network).",
    ),
    Topic(
        "The drop-in for DDP",
        "_dropin",
        "Those that begin with a capital letter are in torch's words. See [moving from DDP](../how-to/migration.md).",
    ),
    Topic("Surviving a dead rank", "_survive", "See [surviving a dead rank](../how-to/surviving.md)."),
    Topic(
        "The instep command",
        "_cli _checker _utils/boot",
        "See [the command line](command-line.md). The checker's findings are in [its own reference](checker.md).",
    ),
    Topic("Other messages", "", "See [the API reference](api.md)."),
]
# Strings that have the form of a message, and are none: tables, errors that instep catches, and halves of sentences.
_NOT_SHOWN = ("_api/stats/time_table.py", "_checker/sandbox/", "_protocol/masks.py", "_transport/data.py")
_HALVES = ("add up the denominators", "the other hosts", "the other ranks at", "the first host to", "rank 0 to open")
_END_OF_SENTENCE = re.compile(r"(?<=\.) (?=[A-Z…]|instep |[a-z]\w*[=(.])")
_VERBS = (
    "add|build|call|capture|change|check|choose|count|create|do not|drop|edit|end|give|have|import|install|"
    "keep|leave|let|make|move|name|open|pad|pass|put|raise|remove|replicate|resize|restart|restore|resume|return|run|"
    "save|see|seed|set|shard|start|step|take|train|turn|update|use|weigh|wrap"
)
_ADVISES = re.compile(rf"(^|, (so )?(first )?|^First |^Only .* )({_VERBS})[ .](?!is )", re.I)
# Messages whose advice is put together when they are raised, and the sections of the page that explain them.
_SECTIONS = {
    "the ranks are at different points": "the ranks are at different points of training",
    "have drifted apart": "DriftError",
    "did not arrive": "StallError",
    "but their data has not": "StallError",
    "goes on waiting": "StallError",
    f"s at {VARIES}: {VARIES}": "StallError",
    f"{VARIES} left while": "a rank left while the others waited",
    f"{VARIES} left in the middle": "a rank left while the others waited",
    "a part's result depends": "a part's result depends on another part",
    "NLL losses are means": "the parts' cross-entropy or NLL losses are means over labels",
}


def first_words(text: str) -> str:
    """Return a message's first sentence, as far as it is on its first line."""
    line, _, rest = text.partition("\n")
    words = _END_OF_SENTENCE.split(line)[0]
    words += f" {VARIES}" * (words == line and bool(rest) and not line.endswith((".", ":", VARIES)))
    return re.sub(f"{VARIES}+", VARIES, words)


def advice(text: str) -> str:
    """Return the first later sentence of a message that says what to do, or else simply the next one, if any."""
    later = _END_OF_SENTENCE.split(" ".join(line for line in text.splitlines() if line != VARIES))[1:]
    return next((sentence for sentence in later if _ADVISES.search(sentence)), later[0] if later else "")


def _topic_of(file: str) -> Topic:
    matches = [(len(each), topic) for topic in TOPICS for each in topic.files.split() if file.startswith(each)]
    return max(matches)[1] if matches else TOPICS[-1]


def _rows(messages: list[Message]) -> list[str]:
    """Make a table's rows. The forms of one message share a row if they have the same advice."""
    fixes: dict[str, set[str]] = defaultdict(set)
    places = {}
    for message in messages:
        words = first_words(message.text)
        fixes[words].add(advice(message.text))
        places.setdefault(words, (message.file, message.line))
    cells: dict[tuple[object, str], list[str]] = defaultdict(list)
    for words in sorted(fixes, key=_alphabetically):
        cells[places[words], _what_to_do(words, fixes[words])].append(words)
    return [f"| {_cell_of(forms)} | {fix} |" for (_, fix), forms in cells.items()]


def _what_to_do(words: str, fixes: set[str]) -> str:
    if section := next((title for key, title in _SECTIONS.items() if key in words), None):
        anchor = re.sub(r"[^\w -]", "", section.lower()).replace(" ", "-")
        return f"See [{section}](#{anchor})."
    several = [_escaped(fix) for fix in _most_general(sorted(filter(None, fixes)))]
    return "<br>".join(["The message says which of these applies:", *several] if several[1:] else several) or "—"


def _cell_of(forms: list[str]) -> str:
    quoted = (f"`` {words} ``" if "`" in words else f"`{words}`" for words in _most_general(forms))
    return "<br>".join(quoted)


def _most_general(texts: list[str]) -> list[str]:
    """Leave out each text that is a case of another, if that other has enough fixed words to be searched for."""
    patterns = {text: ".*".join(map(re.escape, text.split(VARIES))) for text in texts if len(text.split()) > 5}

    def covers(general: str, text: str) -> bool:
        return general in patterns and re.fullmatch(patterns[general], text) is not None

    return [text for text in texts if not any(covers(other, text) and not covers(text, other) for other in texts)]


def _alphabetically(words: str) -> tuple[str, str]:
    return words.lower().lstrip(f"{VARIES} .-"), words


def _escaped(text: str) -> str:
    """Escape what Markdown would take for emphasis, a link, a tag or a table's border, except in code."""
    return re.sub(r"(`[^`]*`)|[*\[|]|(?<!\w)_|<", lambda m: m[1] or ("&lt;" if m[0] == "<" else f"\\{m[0]}"), text)


def index_of(package: Path) -> str:
    by_topic = defaultdict(list)
    for message in Source(package).messages():
        has_words = len(re.findall(r"\S*[A-Za-z]\S*", first_words(message.text))) > 1
        if has_words and not message.file.startswith(_NOT_SHOWN) and not message.text.startswith(_HALVES):
            by_topic[_topic_of(message.file)].append(message)
    lines = []
    for topic in filter(by_topic.__contains__, TOPICS):
        lines += ["", f"### {topic.title}", "", topic.introduction, ""]
        lines += ["| The message begins | What to do |", "| --- | --- |", *_rows(by_topic[topic])]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    by_hand = PAGE.read_text("utf-8").partition(MARKER)[0]
    PAGE.write_text(by_hand + MARKER + index_of(ROOT / "src/instep"), "utf-8")
