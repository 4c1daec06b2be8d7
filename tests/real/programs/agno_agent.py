"""A refund agent on Agno, which passes a tool's exception on as bare text."""

from agno.agent import Agent
from agno.models.openai import OpenAIChat
from store import MODEL, TASK, URL, get_order, refund_order

model = OpenAIChat(id=MODEL, base_url=URL + "/v1")
agent = Agent(model=model, tools=[get_order, refund_order], telemetry=False)
print(agent.run(TASK).content)
