"""The web UI's events with no browser, as Gradio's own client sends them."""

import json
import secrets


class Session:
    def __init__(self, http):
        self._http, self._hash = http, secrets.token_hex(5)
        self.config = http.get("/config").json()

    def join(self, handler, *values, **event_data):
        [event] = [dependency for dependency in self.config["dependencies"] if dependency["api_name"] == handler]
        usual = {component["id"]: component["props"].get("value") for component in self.config["components"]}
        data = [*values, *(usual[key] for key in event["inputs"][len(values) :])]
        body = {"fn_index": event["id"], "data": data, "event_data": event_data, "session_hash": self._hash}
        self._http.post("/gradio_api/queue/join", json=body).raise_for_status()

    def say(self, text, visitor, *settings, message_id=None):
        """Gives the message's id, which is also that of a chat that it begins."""
        self.join(
            "send", visitor, *settings, id=(message_id := message_id or secrets.token_hex(8)), text=text, uploads=[]
        )
        return message_id

    def lines(self):
        """What the server sends, as it comes."""
        with self._http.stream("GET", "/gradio_api/queue/data", params={"session_hash": self._hash}) as reply:
            yield from filter(None, reply.iter_lines())

    def output(self):
        messages = [json.loads(line.removeprefix("data: ")) for line in self.lines()]
        return next(message["output"] for message in messages if message["msg"] == "process_completed")

    def call(self, handler, *values, **event_data):
        self.join(handler, *values, **event_data)
        return self.output()
