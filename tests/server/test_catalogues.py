import pytest
from server.serving import served

from gpt3dist.server.model import ServedModel


def test_a_preloaded_catalogue_is_chosen_by_name(tiny):
    catalogues = {"items": [[97, 98], [99], [100, 101]], "words": ["x", "y"]}
    options = {"beam_width": 3, "n": 3, "exclude": [1]}
    with served(tiny, catalogues=catalogues) as client:
        extra = {"catalogue": "items", **options}
        reply = client.openai().completions.create(model="m", prompt="?", extra_body=extra)
        expected = tiny.generate("?", choices=catalogues["items"], **options)
        assert [(x.choice, x.text) for x in reply.choices] == [(x.choice, x.text) for x in expected]
        assert {x.choice for x in expected} == {0, 2}
        for fields, cause in [
            ({"catalogue": "other"}, "items"),
            ({"catalogue": ["items"]}, "items"),
            ({"catalogue": "items", "choices": ["a"]}, "cannot go with choices"),
        ]:
            status, body = client.complete(prompt="?", **fields)
            assert status == 400 and cause in body["message"]


def test_a_bad_catalogue_stops_the_server_from_starting(tiny):
    with pytest.raises(ValueError, match="catalogue items: choices holds 9999"):
        ServedModel(tiny, "tiny", catalogues={"items": [[9999]]})
