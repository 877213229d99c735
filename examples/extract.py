"""From prose to a Pydantic model: python examples/extract.py [MODEL]"""

import sys
from typing import Literal

from pydantic import BaseModel, Field

import radixlm as rl


class Order(BaseModel):
    customer_name: str = Field(max_length=20)
    product: Literal["lamp", "kettle", "chair"]
    quantity: int = Field(ge=1, le=99)


@rl.function
def extract(s, message):
    s += rl.user(f"Give this order as JSON.\n{message}")
    s += rl.assistant(rl.gen("order", dtype=Order, temperature=0))
    return s.value("order")


model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
with rl.Engine(model) as engine:
    state = extract.run("My name is Ada. Please send me 3 kettles.", backend=engine)
    print(repr(state.ret_value))
