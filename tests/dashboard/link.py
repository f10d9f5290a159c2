"""A connection between Chromium and the dashboard that a test can stall."""

from contextlib import contextmanager

from streamlit.proto.ForwardMsg_pb2 import ForwardMsg

from tests.servers import eventually


class Direction:
    """Passes on the messages that go one way, and can hold them back."""

    def __init__(self):
        self.receiver = None
        self.count = 0
        self.held = None

    def carry(self, message):
        self.count += 1
        if self.held is None:
            self.receiver.send(message)
        else:
            self.held.append(message)

    @contextmanager
    def stalled(self):
        self.held = []
        yield
        while self.held:
            self.receiver.send(self.held.pop(0))
        self.held = None


class Link:
    """Stands between a page and the dashboard."""

    def __init__(self, page):
        self.page = page
        self.requests = Direction()
        self.replies = Direction()
        page.route_web_socket("**/_stcore/stream", self.connect)

    def connect(self, browser):
        server = browser.connect_to_server()
        self.requests.receiver = server
        self.replies.receiver = browser
        browser.on_message(self.requests.carry)
        server.on_message(self.replies.carry)

    def wait_until(self, check):
        # Playwright delivers messages only while one of its own calls is waiting.
        eventually(lambda: self.page.wait_for_timeout(50) or check())

    def wait_for_held_label(self, label, times):
        self.wait_until(lambda: sum(label.encode() in reply for reply in self.replies.held) >= times)

    def wait_for_held_end_of_run(self):
        def ends_run(reply):
            return ForwardMsg.FromString(reply).HasField("script_finished")

        self.wait_until(lambda: any(map(ends_run, self.replies.held)))

    def wait_for_timer(self):
        sent = self.requests.count
        self.wait_until(lambda: self.requests.count > sent)
        self.page.wait_for_timeout(1000)
