"""Two AutoGen agents take turns until one approves, or until the limit of messages."""

import asyncio

import store
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.conditions import MaxMessageTermination, TextMentionTermination
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_ext.models.openai import OpenAIChatCompletionClient


async def main():
    client = OpenAIChatCompletionClient(model=store.MODEL, base_url=store.URL + "/v1")
    agents = [
        AssistantAgent(name, client, system_message=f"You are the {name}.")
        for name in ("writer", "critic")
    ]
    ending = TextMentionTermination("APPROVED") | MaxMessageTermination(11)
    team = RoundRobinGroupChat(agents, termination_condition=ending)
    result = await team.run(task="Agree on a slogan for a shoe store")
    print(result.stop_reason)


asyncio.run(main())
