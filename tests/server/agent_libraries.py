"""A tool round trip with one library: python agent_libraries.py LIBRARY BASE_URL.

The model has no tool template, so each library requires the call, and then forbids another.
"""

import sys
from typing import Literal

import pydantic

QUESTION, RESULT = "Is it raining in Rome?", "It is snowing in Rome."
City = Literal["Paris", "Rome"]
cities = []


def weather(city: City) -> str:
    """The weather in a city."""
    cities.append(city)
    return RESULT


def langchain(url, **options):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(
        model="m", base_url=url, api_key="-", temperature=0, max_tokens=40, **options
    )
    bound = model.bind_tools([function := tool(weather)], tool_choice="required")
    first, *rest = bound.stream(QUESTION)
    called = sum(rest, first)
    assert called.tool_calls == bound.invoke(QUESTION).tool_calls
    history = [("user", QUESTION), called, function.invoke(called.tool_calls[0])]
    return model.bind_tools([function], tool_choice="none").invoke(history).text


def langchain_responses(url):
    return langchain(url, use_responses_api=True)


def instructor(url):
    import instructor
    import openai

    class Place(pydantic.BaseModel):
        city: City

    client = instructor.from_openai(openai.OpenAI(base_url=url, api_key="-"))
    messages = [{"role": "user", "content": QUESTION}]
    place = client.create(model="m", messages=messages, response_model=Place, temperature=0)
    return weather(place.city)


def pydantic_ai(url, kind="OpenAIChatModel"):
    from pydantic_ai import Agent
    from pydantic_ai.models import openai
    from pydantic_ai.providers.openai import OpenAIProvider

    def settings(context):
        choice = "none" if cities else "required"
        return {"temperature": 0, "max_tokens": 40, "tool_choice": choice}

    model = getattr(openai, kind)("m", provider=OpenAIProvider(base_url=url, api_key="-"))
    return Agent(model, tools=[weather], model_settings=settings).run_sync(QUESTION).output


def pydantic_ai_responses(url):
    return pydantic_ai(url, "OpenAIResponsesModel")


if __name__ == "__main__":
    answer = globals()[sys.argv[1]](sys.argv[2])
    assert cities == ["Rome"], cities
    print(answer)
