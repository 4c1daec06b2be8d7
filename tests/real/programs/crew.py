"""A CrewAI crew: a researcher reads the policy, and then a clerk makes the refund."""

import store
from crewai import LLM, Agent, Crew, Task
from crewai.tools import tool

llm = LLM(model=store.MODEL, base_url=store.URL + "/v1")


def assigned(role, work, *tools):
    agent = Agent(
        role=role,
        goal="Help the customer",
        backstory="You work at a shoe store.",
        tools=[tool(function.__name__)(function) for function in tools],
        llm=llm,
        max_iter=5,
    )
    return Task(description=work, expected_output="One sentence", agent=agent)


tasks = [
    assigned("the researcher", "Find how long a customer has to return goods", store.read_policy),
    assigned("the clerk", store.TASK, store.get_order, store.refund_order),
]
crew = Crew(agents=[task.agent for task in tasks], tasks=tasks, tracing=False)
print(crew.kickoff())
