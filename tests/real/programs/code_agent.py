"""A smolagents CodeAgent, whose tool calls are Python in the text of its replies."""

import store
from smolagents import CodeAgent, LogLevel, OpenAIServerModel, tool

agent = CodeAgent(
    tools=[tool(store.get_order), tool(store.refund_order)],
    model=OpenAIServerModel(store.MODEL, api_base=store.URL + "/v1"),
    max_steps=5,
    verbosity_level=LogLevel.OFF,
)
print(agent.run(store.TASK))  # asks: code
