// The entry point of a saved page, which holds its one record.

import { start } from "./app.js";

const { header, content } = JSON.parse(document.getElementById("report").textContent);
start(async () => content, { sideBar: false }).show([{ ...header, run: "", tag: "", step: 0 }]);
