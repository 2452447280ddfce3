"""Charts and tables as plain functions of results, for the pages and the HTML report. No Streamlit here."""
