"""A LlamaIndex ReAct agent, whose tool calls are lines in the text of its replies."""

import asyncio

import store
from llama_index.core.agent.workflow import ReActAgent
from llama_index.core.workflow.errors import WorkflowRuntimeError
from llama_index.llms.openai import OpenAI


async def main():
    llm = OpenAI(model=store.MODEL, api_base=store.URL + "/v1")
    agent = ReActAgent(tools=[store.get_order, store.refund_order], llm=llm)
    try:
        print(await agent.run(store.TASK, max_iterations=6))
    except WorkflowRuntimeError:
        print("Out of turns.")


asyncio.run(main())
