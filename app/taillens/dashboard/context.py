"""What every page is given."""

from dataclasses import dataclass

from streamlit.navigation.page import StreamlitPage

from taillens.server.services import Services


@dataclass(frozen=True)
class Context:
    services: Services
    pages: dict[str, StreamlitPage]  # by their path in the URL, for links
