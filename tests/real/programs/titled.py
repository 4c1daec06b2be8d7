"""Serves one customer, and then asks for a title that it can do without."""

import desk
import openai
import store

answer = desk.serve(store.TASK)
print(answer)
prompt = f"Write a title for this chat.\n\nCustomer: {store.TASK}\nDesk: {answer}"
try:
    reply = desk.client().chat.completions.create(
        model="gpt-4.1-nano", messages=[{"role": "user", "content": prompt}]
    )
    print(reply.choices[0].message.content)
except openai.InternalServerError:
    print("Untitled")
