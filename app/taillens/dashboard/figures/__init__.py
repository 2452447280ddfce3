"""Plotly figures as plain functions of results. Nothing here imports Streamlit."""
