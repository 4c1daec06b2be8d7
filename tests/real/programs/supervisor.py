"""A supervisor on the OpenAI Agents SDK, with two sub-agents as its tools."""

import store
from agents import Agent, OpenAIResponsesModel, Runner, function_tool
from openai import AsyncOpenAI

model = OpenAIResponsesModel(store.MODEL, AsyncOpenAI(base_url=store.URL + "/v1"))


def agent(name, *tools):
    return Agent(name=name, instructions=f"You are the {name}.", model=model, tools=list(tools))


researcher = agent("researcher", function_tool(store.read_policy))
clerk = agent("clerk", function_tool(store.get_order), function_tool(store.refund_order))
supervisor = agent(
    "supervisor",
    researcher.as_tool("ask_researcher", "Ask about the store's policy."),
    clerk.as_tool("ask_clerk", "Have the clerk handle an order.", max_turns=5),
    function_tool(store.refund_order),
)
print(Runner.run_sync(supervisor, store.TASK).final_output)
