"""The interactive view of a report, which both the TensorBoard tab and a saved HTML page show.

`content.py` turns a report into plain data, and the JavaScript in `static/` draws that data.
"""
