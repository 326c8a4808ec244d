import json
import pickle

import numpy as np
import pytest
import transformers
from hypothesis import given

from pipeline.config.load import load_config
from pipeline.shards.marks import UPPERCASE, WORD
from pipeline.tokenizer.chat import ChatTemplate
from pipeline.tokenizer.folder import MARKER_NAME, load_tokenizer, save_tokenizer, tokenizer_digest
from pipeline.tokenizer.framing import tokenizer_files
from pipeline.tokenizer.pretrained import load_pretrained
from preprocess.tokenize.encode import DocumentEncoder
from tests.support import settings as small
from tests.tokenizer_zoo import awkward_text

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [
    {"role": "user", "content": "Write <b> é\n\n    twice.", "name": None},
    {"role": "assistant", "content": "\tdone", "reasoning": "Easy.", "tool_calls": [{"b": "<é>", "a": 1}]},
]
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
  {% if message.role == 'tool' %}{{ raise_exception('No tools here!') }}{% elif loop.index > 5 %}{% break %}{% endif %}
  {% generation %}{{ message.name }}{{ message.thinking }}:{{ message.content }}{% endgeneration %}
  {% if message.tool_calls %}{{ message.tool_calls | tojson(indent=1) }}{% endif %}{{ eos_token }}
{% endfor %}
{% if tools is not none or add_generation_prompt %}more{% endif %}
"""


@pytest.fixture(scope="module")
def smol():
    return load_pretrained(SMOL)


@pytest.mark.parametrize("place", ["file", "settings", "list"])
def test_a_template_renders_as_in_transformers_and_survives_an_export(tmp_path, place):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n[GO]\n[STOP]\n")
    settings = {"tokenizer_class": "BertTokenizer", "bos_token": "[GO]", "eos_token": "[STOP]"}
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": TEMPLATE}]
    settings["chat_template"] = {"file": "no", "settings": TEMPLATE, "list": named}[place]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    if place == "file":
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    tokenizer = load_pretrained(str(tmp_path))
    rendered = tokenizer.chat_template.render(CHAT)
    (export := tmp_path / "export").mkdir()
    for name, text in tokenizer_files(
        load_config("llama", small("llama", corpus=tmp_path, output=tmp_path / "run")), tokenizer
    ).items():
        (export / name).write_text(text)
    for folder in (tmp_path, export):
        assert rendered == transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(CHAT, tokenize=False)
    with pytest.raises(ValueError, match="No tools here!"):
        tokenizer.chat_template.render([{"role": "tool", "content": ""}])


@pytest.mark.parametrize("source", ["{% if %}", "{{ messages.pop() }}", "{{ messages[0].content + 1 }}"])
def test_a_template_that_fails_raises_one_kind_of_error(source):
    with pytest.raises(ValueError, match=r"\w"):
        ChatTemplate(source).render(CHAT)


def test_a_real_chat_gets_transformers_ids(smol):
    template = pickle.loads(pickle.dumps(smol.chat_template))
    assert {template} == {smol.chat_template}
    theirs = transformers.AutoTokenizer.from_pretrained(SMOL)
    text, encoder = template.render(CHAT).encode(), DocumentEncoder(smol)
    columns = encoder.columns([text], control_tokens=True)
    ids, marks = columns["tokens"][0], columns["marks"][0]
    assert ids.tolist() == theirs.apply_chat_template(CHAT)["input_ids"]
    controls = np.flatnonzero(np.isin(ids, theirs.all_special_ids))
    assert len(controls) == 6 and (marks[controls] & WORD).all() and (marks[controls + 1] & WORD).all()
    assert not np.isin(encoder.columns([text])["tokens"][0], theirs.all_special_ids).any()


def test_the_template_is_stored_and_counts_in_the_digest(smol, tmp_path):
    save_tokenizer(smol, folder := tmp_path / "tokenizer")
    assert load_tokenizer(folder).chat_template == smol.chat_template
    with_template, marker = tokenizer_digest(folder), json.loads((folder / MARKER_NAME).read_text())
    del marker["chat_template"]
    (folder / MARKER_NAME).write_text(json.dumps(marker))
    assert tokenizer_digest(folder) != with_template


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("bpe", "[EOD]"), ("openai-community/gpt2", "<|endoftext|>"), ("given-bpe", "</s>"), ("vocab.txt", None)],
)
def test_the_end_of_text(tokenizers_by_kind, kind, expected):
    assert tokenizers_by_kind(kind)[0].end_of_text == expected


@pytest.mark.parametrize(
    "kind", ["bpe", "given-verbatim", pytest.param("FacebookAI/roberta-base", marks=pytest.mark.long)]
)
def test_control_tokens_get_the_ids_of_the_export(tokenizers_by_kind, kind, tmp_path):
    tokenizer = tokenizers_by_kind(kind)[0]
    files, encoder = (
        tokenizer_files(load_config("bert", small("bert", corpus=tmp_path, output=tmp_path / "run")), tokenizer),
        DocumentEncoder(tokenizer),
    )
    exported = type(tokenizer.to_huggingface()).from_str(files["tokenizer.json"])

    @given(awkward_text)
    def check(text):
        columns = encoder.columns([text.encode()], control_tokens=True)
        assert columns["tokens"][0].tolist() == exported.encode(text, add_special_tokens=False).ids
        assert not (columns["marks"][0][np.isin(columns["tokens"][0], tokenizer.control_ids)] & UPPERCASE).any()

    check()
