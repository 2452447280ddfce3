"""The Data page's form that connects a Prometheus."""

import streamlit as st

from taillens.dashboard import widgets
from taillens.dashboard.context import Context
from taillens.server import following
from taillens_data.errors import TaillensError


def show_form(context: Context) -> None:
    services = context.services
    with st.container(gap="xsmall"):
        widgets.heading("Connect Prometheus", "The engines' metrics alone are enough for a finding.")
        try:
            if (source := following.followed(services)) is None:
                _connect(context)
                return
            widgets.caption(f"{source.label} fills the run {services.config.sources.run!r}.")
            if following.configured(services.config):
                st.caption("It is named in this server's settings.")
            elif st.button("Disconnect", disabled=context.read_only):
                context.require_full_access()
                following.disconnect(services)
                st.rerun()
        except TaillensError as error:
            widgets.error(error)


def _connect(context: Context) -> None:
    with st.form("prometheus", border=False), st.container(horizontal=True, vertical_alignment="bottom"):
        url = st.text_input("Prometheus URL", placeholder="http://prometheus:9090", width=320)
        selector = st.text_input("Label selector", placeholder='namespace="prod" (optional)', width=320)
        clicked = st.form_submit_button("Connect", disabled=context.read_only)
    st.caption("For one that needs a token or a password, start the server with `--prometheus URL`.")
    if clicked:
        context.require_full_access()
        with st.spinner("Asking Prometheus…"):
            following.connect(context.services, url, selector)
        st.rerun()
