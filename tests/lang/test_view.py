"""The HTML page of a run."""

import re
from html.parser import HTMLParser

import radixlm as rl


class Page(HTMLParser):
    """A page's tags, and its texts by the class of their span. Other texts are under None."""

    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.colours = {}
        self._colour = None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self._colour = dict(attributes).get("class") if tag == "span" else None

    def handle_endtag(self, tag):
        self._colour = None

    def handle_data(self, data):
        self.colours.setdefault(self._colour, []).append(data)

    def texts(self, colour):
        _legend, *texts = self.colours[colour]
        return texts


def test_the_page_colours_the_text_and_keeps_it_text(backend):
    markup = "<script>alert(1)</script><img src=x>"

    @rl.function
    def program(s):
        s += "A:" + rl.gen(markup, regex=f"{re.escape(markup)};[0-9]")
        s.sync()
        forks = s.fork(2)
        forks[0] += "B:" + rl.select("choice", [markup, markup + "!"])
        forks[1] += rl.gen("bad", regex="<img>(")

    rl.flush_cache(backend)
    state = program.run(backend=backend)
    page = Page(state.html())
    assert not page.tags & {"script", "img", "link"}
    assert Page(state._repr_html_()).tags == {"iframe"}
    assert page.texts("forced") == [f"{markup};"]
    assert page.texts("sampled") == [state[markup][-1], markup]
    assert page.texts("computed") == ["A:", "B:"]
    assert "└ fork 1" in page.colours[None]

    again = Page(program.run(backend=backend).html())
    assert again.texts("cached")[0] == "A:"
