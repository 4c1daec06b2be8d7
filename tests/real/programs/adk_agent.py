"""A Google ADK agent: adk_agent.py plain|stream. With aiohttp installed, ADK sends through it."""

import asyncio
import sys

import store
from google.adk.agents import Agent
from google.adk.agents.run_config import RunConfig, StreamingMode
from google.adk.models import Gemini
from google.adk.runners import InMemoryRunner
from google.genai import types


def tell_the_model(tool, args, tool_context, error):
    return {"error": str(error)}


async def main():
    agent = Agent(
        name="clerk",
        model=Gemini(model="gemini-2.5-flash", base_url=store.URL),
        instruction="You work at the help desk of a shoe store.",
        tools=[store.get_order, store.refund_order],
        on_tool_error_callback=tell_the_model,
    )
    runner = InMemoryRunner(agent, app_name="store")
    session = await runner.session_service.create_session(app_name="store", user_id="customer")
    mode = StreamingMode.SSE if sys.argv[1] == "stream" else StreamingMode.NONE
    async for event in runner.run_async(
        user_id="customer",
        session_id=session.id,
        new_message=types.UserContent(store.TASK),
        run_config=RunConfig(streaming_mode=mode),
    ):
        if event.is_final_response():
            print(event.content.parts[0].text)


asyncio.run(main())
