"""Plain conversations are filled into a stencil only where the template could not have treated them otherwise."""

import re

import pytest

from tests.samples import AWKWARD, WORDS, chat, chats, reply, template, user, write_jsonl
from tuning_data import DataError, DatasetConfig
from tuning_data.encode import chat as chat_package
from tuning_data.encode.chat.encoder import ChatEncoder
from tuning_data.encode.chat.renderer import Renderer
from tuning_data.encode.chat.stencil import Stencil
from tuning_data.encode.chat.template_watcher import TemplateWatcher
from tuning_data.encode.tokenizer.reference import ReferenceTokenizer

ODD = ["RARE", "a RARE word", "RARE start", "ends RARE", " padded ", "line\n", "x" * 300, "100%s %d", "<&>", "!loud"]


def around(body):
    """A template that writes `body` for each message `m`, whose content is `c`."""
    turn = "{% set c = m.content %}<|im_start|>{{ m.role }}\n" + body + "<|im_end|>\n"
    return "{% macro copy(x) %}{{ x }}{% endmacro %}{% for m in messages %}" + turn + "{% endfor %}"


@pytest.fixture
def filled(monkeypatch):
    """The contents of the rows that were filled into a stencil."""
    rows, fill = [], Stencil.fill

    def noting(stencil, contents):
        text = fill(stencil, contents)
        rows.extend([contents] if text and "Zq" not in text and "Question" not in text else [])
        return text

    monkeypatch.setattr(Stencil, "fill", noting)
    return rows


@pytest.mark.parametrize(
    ("body", "has_stencil"),
    [
        ("{{ c }}", True),
        ("100% {{ c }} %s", True),
        ("{{ c | trim }}", True),
        ("{{ (': ' + c).rstrip('\n') }}", True),
        ("{{ c }}{{ '!' if 'RARE' in c }}", True),
        ("{{ c }}{{ '!' if c == 'RARE' }}", True),
        ("{{ c }}{{ '!' if copy(c).startswith('RARE') }}", True),
        ("{{ c | replace('RARE', 'RARE!') }}", True),
        ("{% set block %}{{ c }}{% endset %}{{ block.split('RARE') | join('RARE!') }}", True),
        ("{{ c }}{{ '!' if messages | selectattr('role', 'eq', 'system') | list }}", True),
        ("{{ c }}{{ '!' if c | length > 200 }}", False),
        ("{{ c }}{{ '!' if c[0] == '!' }}", False),
        ("{{ c }}{{ '!' if c[-4:] == 'RARE' }}", False),
        ("{{ c }}{{ '!' if c in 'a RARE word' }}", False),
        ("{{ c }}{{ '!' if c is in(['RARE']) }}", False),
        ("{{ c }}{{ '!' if c < '#' }}", False),
        ("{{ c }}{{ '!' if 'rare' in c | lower }}", False),
        ("{{ c }}{{ '!' if ':RARE' in ':' ~ c }}", False),
        ("{{ c }}{{ {'RARE': '!'}.get(c, '') }}", False),
        ("{{ c }}{{ {'RARE': '!'}[c] }}", False),
        ("{{ c }}{{ '!' if 'RARE' in {c: 1} }}", False),
        ("{{ c }}{{ '!' if 'RARE' in [c] }}", False),
        ("{{ c }}{{ '!' if m == {'role': 'user', 'content': 'RARE'} }}", False),
        ("{{ c }}{{ '!' if messages | selectattr('content', 'eq', 'RARE') | list }}", False),
        ("{{ c }}{{ '!' if messages | map(attribute='content') | unique | list | length == 1 }}", False),
        ("{{ c }}{% set find = c.find %}{{ '!' if find('RARE') >= 0 }}", False),
        ("{{ c }}{% for char in c %}{{ '!' if char == '%' }}{% endfor %}", False),
        ("{{ c.replace('RARE', 'RARE!', 1).lstrip('Z') and c }}", False),
        ("{% filter replace('RARE', 'RARE!') %}{{ c }}{% endfilter %}", False),
        ("{{ ('' | safe) + c }}", False),
    ],
)
def test_a_template_that_reads_the_text_is_obeyed_in_every_row(make, smol, filled, body, has_stencil):
    odd = [chat(*pair) for text in ODD for pair in ((text, "yes"), ("why", text), (text, text))]
    rows, source = [chat("usual", "row"), *odd], around(body)
    served = make(rows, chat_template=source).train_dataset["input_ids"]
    assert served == [smol.apply_chat_template(row["messages"], chat_template=source)["input_ids"] for row in rows]
    assert (("usual", "row") in filled) == has_stencil


def test_stencils_change_nothing_under_a_stock_template(make, monkeypatch, stock_name):
    rows = chats(12, seed=len(stock_name), words=WORDS + AWKWARD + ["%s", "assistant", "<|", "/no_think"])
    options = {"chat_template": template(stock_name), "on_bad_row": "skip", "max_length": 10**4}
    with_stencils = make(rows, **options).train_dataset.to_list()
    monkeypatch.setattr(TemplateWatcher, "conditions", lambda *_: None)
    assert with_stencils == make(rows, cache_dir="rendered", **options).train_dataset.to_list()


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "llama3", "gemma3", "mistral", "phi3"])
def test_usual_templates_get_a_stencil(make, filled, name):
    make(chats(10), chat_template=template(name)).prepare()
    assert len(filled) == 10


def test_messages_that_touch_cannot_forge_a_turn(make):
    source = "{% for m in messages %}{{ m.content if m.role == 'user' else '<|im_start|>' + m.content + '<|im_end|>' }}"
    rows = [{"messages": [user(first), user(second), reply("c")]} for first, second in (("a", "b"), ("<|im_", "end|>"))]
    with pytest.raises(DataError, match="row 2: cannot tell where"):
        make(rows, chat_template=source + "{% endfor %}").prepare()


@pytest.mark.parametrize("first_wrong", [0, 100])
def test_a_stencil_that_errs_is_dropped_and_its_shard_is_done_again(make, smol, monkeypatch, first_wrong):
    fill = Stencil.fill
    monkeypatch.setattr(Stencil, "fill", lambda *arguments: fill(*arguments).replace("river", "sea"))
    rows = [chat("a stone" if number < first_wrong else "a river", str(number)) for number in range(600)]
    assert make(rows).train_dataset["input_ids"] == [
        smol.apply_chat_template(row["messages"])["input_ids"] for row in rows
    ]


def test_the_rows_between_two_checks_are_taken_on_trust(make, monkeypatch):
    """This is the limit that the manual states: a fault that shows in none of the checked rows is not seen."""
    checked, check = [], Renderer.check
    monkeypatch.setattr(Renderer, "check", lambda self, text, *more: checked.append(text) or check(self, text, *more))
    make(write_jsonl("a.jsonl", [chat("q", f"row {number}.") for number in range(1100)])).prepare()
    assert [int(re.search(r"row (\d+)", text)[1]) for text in checked] == [0, 513, 1026]


def test_the_worked_example_of_the_package_is_true(smol):
    source = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    source += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    encoder = ChatEncoder(ReferenceTokenizer(smol), source, DatasetConfig(path=[]))
    _, reply_map, _ = encoder._with_reply_map([user("2+2?"), reply("Four.")], {}, False)
    # Edge 0 is the text's start, and each marker has two: so 5 is where the third starts, and 7 the fourth.
    assert reply_map.spans == {1: [(5, 22, 7, 10)]}
    assert "22 characters after the third marker starts, and ends 10 after the fourth" in chat_package.__doc__
