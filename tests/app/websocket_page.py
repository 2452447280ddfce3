"""A page of a real server, driven over its websocket. Unlike a browser, it can click a disabled button."""

import json
from contextlib import ExitStack

from streamlit.proto.BackMsg_pb2 import BackMsg
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg
from streamlit.proto.WidgetStates_pb2 import WidgetState
from websockets.sync.client import connect

from tests.app.dashboard.pages import plain
from tests.app.servers import TIMEOUT_S


class Page:
    def __init__(self, server, headers, name, query=""):
        self._server, self._name, self._query = server, name, query
        self._open, self._session, self._values = ExitStack(), "", {}
        self._elements = {}  # by their place on the page, each with its fragment
        self.connect(headers)
        self._run()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._open.close()

    def connect(self, headers):
        """Again, it resumes the session, as a browser does with whichever cookie it has by then."""
        self._open.close()
        connection = connect(
            f"ws{self._server.url[4:]}/_stcore/stream",
            subprotocols=["streamlit", "no-xsrf-token", *filter(None, [self._session])],
            additional_headers=headers,
            proxy=None,
            max_size=None,
        )
        self._socket = self._open.enter_context(connection)

    def text(self):
        kinds = ("markdown", "alert")
        return plain("\n".join(each.body for kind in kinds for each, _ in self._all(kind)))

    def buttons(self):
        """By label. A table with a button in each row is one button, that of its first row."""
        found = {
            plain(each.label): (WidgetState(id=each.id, trigger_value=True), fragment)
            for each, fragment in self._all("button")
        }
        for table, fragment in self._all("dataframe"):
            for widget in table.button_click_widgets.values():
                click = {"data": json.dumps({"row": 0, "label": ""})}
                found[table.alt] = WidgetState(id=widget, string_trigger_value=click), fragment
        return found

    def click(self, label):
        self._run(*self.buttons()[label])

    def type(self, label, text):
        [field] = [each for each, _ in self._all("text_input") if each.label == label]
        self._values[field.id] = WidgetState(id=field.id, string_value=text)

    def upload(self, name, data):
        [(field, _)], http, url = self._all("file_uploader"), self._server.http, self._server.url
        http.get(f"{url}/_stcore/health")
        xsrf = {"x-xsrftoken": http.cookies["_streamlit_xsrf"]}
        target = f"{url}/_stcore/upload_file/{self._session}/{name}"
        http.put(target, files={"file": (name, data)}, headers=xsrf).raise_for_status()
        files = {"uploaded_file_info": [{"name": name, "size": len(data), "file_id": name}]}
        self._values[field.id] = WidgetState(id=field.id, file_uploader_state_value=files)
        self._run()

    def _all(self, kind):
        return [(getattr(each, kind), part) for each, part in self._elements.values() if each.HasField(kind)]

    def _run(self, click=None, fragment=""):
        widgets = {"widgets": [*self._values.values(), *filter(None, [click])]}
        state = {"page_name": self._name, "query_string": self._query, "fragment_id": fragment}
        self._socket.send(BackMsg(rerun_script=state | {"widget_states": widgets}).SerializeToString())
        while True:
            message = ForwardMsg.FromString(self._socket.recv(TIMEOUT_S))
            if message.HasField("new_session"):
                self._session = message.new_session.initialize.session_id
                self._elements = self._elements if fragment else {}
            elif message.delta.HasField("new_element"):
                place = tuple(message.metadata.delta_path)
                self._elements[place] = message.delta.new_element, message.delta.fragment_id
            elif (
                message.HasField("script_finished")
                and message.script_finished != message.FINISHED_EARLY_FOR_RERUN
            ):
                assert not self._all("exception")
                return
