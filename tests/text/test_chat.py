import pytest
from conftest import SMOLLM
from text.samples import hub_folder, write_sentencepiece
from transformers import AutoTokenizer

from gpt3dist.errors import CheckpointError
from gpt3dist.text import byte_tokenizer, load_tokenizer

MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "{{ 1 + 1 }} <é> & 潮水?", "name": None},
    {"role": "assistant", "content": "the tide"},
    {"role": "user", "content": " again\n"},
]
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == "system" %}{% continue %}{% endif %}
    {% generation %}{{ message | tojson }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if tools is none and add_generation_prompt %}{{ strftime_now("reply %%") }}{% endif %}
"""


def with_template(folder, template):
    (folder / "chat_template.jinja").write_text(template)
    return load_tokenizer(write_sentencepiece(folder))


def test_chat_matches_transformers(tmp_path):
    with_template(tmp_path, TEMPLATE).save(tmp_path / "out")
    for folder in (hub_folder(SMOLLM), tmp_path / "out"):
        ours, theirs = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
        for messages in (MESSAGES, MESSAGES[1:2]):
            expected = theirs.apply_chat_template(messages, add_generation_prompt=True)
            assert ours.encode_chat(messages) == expected["input_ids"]


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", ValueError, "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", ValueError, "unsafe"),
        ("{{ messages.pop() }}", ValueError, "unsafe"),
        ("\n{% for %}", CheckpointError, "line 2"),
    ],
)
def test_a_failing_template(tmp_path, template, error, message):
    with pytest.raises(error, match=message):
        with_template(tmp_path, template).encode_chat(MESSAGES)


@pytest.mark.parametrize("messages", [[], "hello", [{"content": "a"}], [{"role": object()}], None])
def test_malformed_messages(tmp_path, messages):
    with pytest.raises(ValueError, match="chat messages"):
        with_template(tmp_path, TEMPLATE).encode_chat(messages)


def test_no_template():
    with pytest.raises(ValueError, match="chat template"):
        byte_tokenizer().encode_chat(MESSAGES)
