"""The pages in Streamlit's own test runner, for the states that need no browser."""

import json

from streamlit.testing.v1 import AppTest
from streamlit.util import calc_hash

from taillens.base.config import load_config
from taillens.dashboard.app import PAGES, UNEXPECTED
from taillens.dashboard.cache import Cache
from taillens.server.monitoring import Monitor
from taillens.server.services import Services, Urls

EVERY_PAGE = [path for path, *_ in PAGES]


def _script(services, cache):
    from taillens.dashboard.app import show

    show(services, cache)


class Site:
    def __init__(self, store, cluster=None):
        config = load_config(None, {"slo": "ttft=200ms", "fleet.cluster": cluster})
        urls = Urls(*["http://127.0.0.1:1"] * 3)
        self.store, self.cache = store, Cache()
        self.services = Services(config, store, Monitor(), urls, roles=frozenset())

    def open(self, page="overview", **query):
        app = AppTest.from_function(_script, args=[self.services, self.cache], default_timeout=120)
        app._page_hash = calc_hash(page)  # its own switch_page knows only pages that are files
        app.query_params.update({name: str(value) for name, value in query.items()})
        assert not app.run().exception
        assert UNEXPECTED not in text(app)
        return app


def plain(markdown):
    return markdown.replace("\\", "").replace("\u2060", "").replace("&nbsp;", " ")


def text(app):
    kinds = (app.markdown, app.caption, app.subheader, app.info, app.warning, app.error, app.code)
    return plain("\n".join(element.value for kind in kinds for element in kind))


def figures(app):
    return {plain(metric.label): plain(metric.value) for metric in app.metric}


def chart(app, key):
    [found] = [each for each in app.get("plotly_chart") if each.proto.id.endswith(f"-{key}")]
    return json.loads(found.proto.spec)


def query(app):
    return {name: value if isinstance(value, str) else value[-1] for name, value in app.query_params.items()}


def sent_bytes(app):
    return sum(element.proto.ByteSize() for element in app._tree if getattr(element, "proto", None))


def button(app, label):
    [found] = [each for each in app.button if plain(each.label) == label]
    return found
