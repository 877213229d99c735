"""Draw an invoice, and have a model read the picture into a Pydantic model.

python examples/invoice.py [MODEL]
"""

import sys

from PIL import Image, ImageDraw, ImageFont
from pydantic import BaseModel, Field

import radixlm as rl

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
LINES = [
    "INVOICE",
    "Invoice number: 4821",
    "Customer: Maria Lopez",
    "",
    "2 desk lamps     $90",
    "1 office chair     $260",
    "",
    "Total: $350",
]


class Invoice(BaseModel):
    invoice_number: int
    customer: str = Field(max_length=40)
    total: int


def draw_invoice():
    page = Image.new("RGB", (900, 640), "white")
    font = ImageFont.load_default(size=44)
    ImageDraw.Draw(page).multiline_text((60, 50), "\n".join(LINES), "black", font, spacing=24)
    return page


@rl.function
def read_invoice(s, page):
    s += rl.user(rl.image(page) + "Give the invoice number, the customer and the total as JSON.")
    s += rl.assistant(rl.gen("invoice", dtype=Invoice, max_tokens=100, temperature=0))


if __name__ == "__main__":
    with rl.Engine(sys.argv[1] if len(sys.argv) > 1 else MODEL) as backend:
        state = read_invoice.run(page=draw_invoice(), backend=backend)
        print(repr(state.value("invoice")))
