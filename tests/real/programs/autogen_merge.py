"""Merges a pull request with AutoGen."""

import asyncio

import store
from autogen_agentchat.agents import AssistantAgent
from autogen_ext.models.openai import OpenAIChatCompletionClient


async def main():
    client = OpenAIChatCompletionClient(model=store.MODEL, base_url=store.URL + "/v1")
    agent = AssistantAgent(
        "merger", client, tools=[store.merge_pull_request], max_tool_iterations=6
    )
    result = await agent.run(task="Merge pull request 412")
    print(result.messages[-1].content)


asyncio.run(main())
