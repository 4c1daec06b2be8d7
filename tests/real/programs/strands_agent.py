"""A refund agent on Strands."""

from store import MODEL, TASK, URL, get_order, refund_order
from strands import Agent, tool
from strands.models.openai import OpenAIModel

model = OpenAIModel(client_args={"base_url": URL + "/v1"}, model_id=MODEL)
agent = Agent(model=model, tools=[tool(get_order), tool(refund_order)], callback_handler=None)
print(str(agent(TASK)).strip())
