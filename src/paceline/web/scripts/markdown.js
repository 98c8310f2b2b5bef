// A model's text as Markdown. This is the only place where a string becomes markup.
//
// markdown-it and highlight.js escape all of the text, so the only tags are those that they write.
// None of those fetches anything: HTML is off, and an image is left as a link to it.

import { button, h } from "./dom.js";

const WEB_ADDRESS = /^https?:\/\//i;

let parser = null; // made on first use, since a report carries neither library

function makeParser() {
  const highlight = (code, language) =>
    hljs.getLanguage(language) ? hljs.highlight(code, { language }).value : "";
  const made = markdownit({ html: false, breaks: true, highlight }).disable("image");
  made.validateLink = (address) => WEB_ADDRESS.test(address);
  return made;
}

/** Blocks that have not changed are kept, so that a selection outlasts the next token. */
export function showMarkdown(element, text) {
  parser ??= makeParser();
  const template = h("template");
  template.innerHTML = parser.render(text);
  for (const link of template.content.querySelectorAll("a")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  }
  const [before, after] = [[...element.children], [...template.content.children]];
  after.forEach((block, n) => {
    if (!before[n]) element.append(block);
    else if (!before[n].isEqualNode(block)) before[n].replaceWith(block);
  });
  before.slice(after.length).forEach((block) => block.remove());
}

/** For a finished reply. Browsers give the clipboard only to localhost and HTTPS. */
export function addCopyButtons(element) {
  if (!navigator.clipboard) return;
  for (const code of element.querySelectorAll("pre > code")) {
    const copy = async () => {
      await navigator.clipboard.writeText(code.textContent);
      made.textContent = "Copied";
    };
    const made = button("Copy", copy, ".copy");
    code.after(made);
  }
}
