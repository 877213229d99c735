"""Extraction over a CSV file: python examples/extract_csv.py [MODEL [MESSAGES.csv]]

Stop it at any time and run it again: it goes on where it was. It reads the column `message`, and
writes orders.csv and its checkpoint in the current folder.
"""

import csv
import sys
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

import radixlm as rl

SAMPLE = """message
My name is Ada. Please send me 3 kettles.
"Hello, this is Omar. I would like 2 lamps."
My name is Mei. Please send me 6 chairs.
"""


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
source = Path(sys.argv[2] if len(sys.argv) > 2 else "messages.csv")
if len(sys.argv) <= 2 and not source.exists():
    source.write_text(SAMPLE)

with rl.Engine(model) as engine, source.open(newline="") as rows:
    states = extract.run_batch(
        ({"message": row["message"]} for row in csv.DictReader(rows)),
        backend=engine,
        checkpoint="orders.checkpoint.jsonl",
        generator_style=True,  # So the file may be larger than memory.
        progress_bar=True,
    )
    # Every run gives every row's state, so the output is written afresh.
    with open("orders.csv", "w", newline="") as target:
        writer = csv.DictWriter(target, [*Order.model_fields, "error"])
        writer.writeheader()
        for state in states:
            error = state.error()
            row = {"error": repr(error)} if error else state.ret_value.model_dump()
            writer.writerow(row)

with open("orders.csv") as target:
    print(target.read(1000))
