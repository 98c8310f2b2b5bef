// Which of the server's models the page shows, and which one the chat asks.

import { fill, h, menu } from "./dom.js";

const TASKS = { embed: "embeddings", rerank: "reranking" };

export class Models {
  all = [];
  shown = null;
  partner = null; // the last one chosen that can chat, so a chat goes on beside an embedder
  chooser = h(".chooser");
  partnerChooser = h(".chooser");
  #drawn = "";
  #onChoice;

  constructor(onChoice) {
    this.#onChoice = onChoice;
  }

  /** A choice stands for as long as the server has a model of that name. */
  update(all, wanted = this.shown?.id) {
    const partners = all.filter(({ task }) => task === "generate");
    const named = (models, name) => models.find(({ id }) => id === name);
    this.all = all;
    this.shown = named(all, wanted) ?? partners[0] ?? all[0];
    this.partner = named(partners, wanted) ?? named(partners, this.partner?.id) ?? partners[0];
    // A menu that is redrawn closes, so that happens only on a change.
    const state = JSON.stringify([all.map(label), this.shown.id, this.partner?.id]);
    if (this.#drawn === state) return;
    this.#drawn = state;
    fill(this.chooser, all.length > 1 && this.#menu("Model shown", all, this.shown));
    const hasChoice = all.length > 1 && this.partner;
    fill(this.partnerChooser, hasChoice && this.#menu("Chat with", partners, this.partner));
  }

  #menu(title, models, chosen) {
    const options = models.map((model) => [model.id, label(model)]);
    const made = menu(title, options, chosen.id, (id) => {
      this.update(this.all, id);
      this.#onChoice();
    });
    made.dataset.key = title;
    return made;
  }
}

const label = ({ id, task }) => (TASKS[task] ? `${id} (${TASKS[task]})` : id);
