// The page's frame and its tabs. A saved report has only `report`; a served page has `served` too.

import { h } from "./dom.js";
import { Follower } from "./follower.js";
import { listenForKeys } from "./keys.js";
import { Live } from "./live.js";
import { Replay } from "./replay.js";
import { report } from "./report.js";
import { connect } from "./server.js";
import { whatIf } from "./what_if.js";

const contents = JSON.parse(document.getElementById("contents").textContent);
const { served } = contents;
if (served) connect(served);
const follower = new Follower();

/** Each tab is built when it is first opened, and has an `element`. Any `open` is for each visit. */
const tabs = [
  contents.report && {
    id: "report",
    label: "Report",
    build: () => ({ element: report(contents.report) }),
  },
  served?.live && { id: "live", label: "Live", build: () => new Live(follower) },
  served?.live && { id: "replay", label: "Replay", build: () => new Replay(follower) },
  served && { id: "what-if", label: "What if", build: () => ({ element: whatIf(served.what_if) }) },
].filter(Boolean);

const main = h("main");
const links = tabs.map(({ id, label }) => h("a", { href: `#${id}` }, label));
const icon = h("img", { src: document.querySelector("link[rel=icon]").href, alt: "" });
const replica = /\/replicas\/([^/]+)\/ui$/.exec(location.pathname)?.[1];
const which = replica && h("span.muted", {}, `replica ${replica}`);
const brand = h("span.brand", {}, icon, "Paceline", which);
const nav = h("nav", { "aria-label": "Views" }, links);
document.body.append(h("header.top", {}, brand, nav, follower.models.chooser), main, follower.warning);

function open() {
  const current = tabs.find(({ id }) => `#${id}` === location.hash) ?? tabs[0];
  if (!current.view) main.append((current.view = current.build()).element);
  tabs.forEach((tab, n) => {
    links[n].ariaCurrent = tab === current ? "page" : null;
    if (tab.view) tab.view.element.hidden = tab !== current;
  });
  document.title = `${current.label} · Paceline`;
  current.view.open?.();
  follower.follow(current.view);
}

addEventListener("hashchange", open);
listenForKeys();
open();
