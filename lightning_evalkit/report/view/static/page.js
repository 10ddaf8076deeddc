// The entry point of a saved page, which holds its one record.

import { address } from "./address.js";
import { start } from "./app.js";

const { title, saved, header, content } = JSON.parse(document.getElementById("report").textContent);
const app = start(async () => content, { address: address(window, ""), page: { title, saved } });
app.show([{ ...header, run: "", tag: "", step: 0 }]);
