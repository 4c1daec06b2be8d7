import shop
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

tools = list(shop.TOOLS.values())
model = ChatOpenAI(model="m", base_url=shop.URL + "/v1", streaming=shop.MODE == "stream")
graph = StateGraph(MessagesState)
graph.add_node("agent", lambda s: {"messages": [model.bind_tools(tools).invoke(s["messages"])]})
graph.add_node("tools", ToolNode(tools, handle_tool_errors=shop.CATCHES))
graph.add_edge(START, "agent").add_edge("tools", "agent")
graph.add_conditional_edges("agent", tools_condition)
state = graph.compile().invoke({"messages": [("user", shop.TASK)]}, {"recursion_limit": 12})
print(state["messages"][-1].content)
