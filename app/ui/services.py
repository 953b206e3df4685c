"""What the tabs share. None of it knows Gradio."""

from nybble.app.hosting.library import NEEDS_KEY, Library
from nybble.app.hosting.model_manager import ModelManager
from nybble.app.hosting.remover import Remover
from nybble.app.ui.background import Background
from nybble.app.ui.chat.attachments import Attachments
from nybble.app.ui.chat.picker import Picker
from nybble.app.ui.chat.room import ChatRoom
from nybble.app.ui.chat.store import ChatStore
from nybble.app.ui.models.downloads import Downloads
from nybble.app.ui.models.sizes import SizeEstimator
from nybble.app.ui.models.switch import Switch
from nybble.app.ui.monitor.history import History
from nybble.app.ui.quantize.jobs import QuantizeJobs
from nybble.app.ui.quantize.uploads import Uploads
from nybble.errors import RequestError


class Services:
    def __init__(self, manager: ModelManager, may_manage: bool) -> None:
        catalog = manager.catalog
        self.manager = manager
        self.may_manage = may_manage
        self.library = Library(catalog, shows_hub_cache=may_manage)
        self.sizes = SizeEstimator(manager)
        self.switch = Switch(manager, self.library, self.sizes)
        self.downloads = Downloads(catalog.entry("", "").options, self.sizes)
        self.jobs = QuantizeJobs(catalog.models_dir, self.library)
        self.chats = ChatRoom(manager, ChatStore(catalog.models_dir), Picker(manager, self.library, self.switch))
        self.uploads = Uploads(may_manage)
        self.attachments = Attachments(manager)
        self.comparisons: dict[str | None, Background] = {}  # by the session that watches it
        self.history = History(manager)
        self.remover = Remover(manager, self.library)
        catalog.claims += [self.downloads.claims, self.jobs.claims]

    def check_may_manage(self) -> None:
        """Every handler that would change the models calls this first."""
        if not self.may_manage:
            raise RequestError(NEEDS_KEY)
