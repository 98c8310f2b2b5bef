// Figures and names as people read them, in the same forms as the terminal's reports.

const WHOLE = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const THREE = new Intl.NumberFormat("en-US", {
  minimumSignificantDigits: 3,
  maximumSignificantDigits: 3,
});
const SHORT = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 4 });
const NONE = "–";

export const count = (value) => (value == null ? NONE : WHOLE.format(value));

export function figure(value) {
  if (value == null) return NONE;
  return value && value < 1000 ? THREE.format(value) : WHOLE.format(value);
}

/** With no trailing zeros, for a tick on an axis or a limit that someone chose. */
export const round = (value) => SHORT.format(value);

export function seconds(value, format = figure) {
  if (value == null) return NONE;
  return value > 0 && value < 0.9995 ? `${format(value * 1000)} ms` : `${format(value)} s`;
}

/** A moment on a run's clock, with enough digits to tell one step from the next. */
export const moment = (value) => (value < 1 ? seconds(value) : `${value.toFixed(2)} s`);

/** Rounded down, so that 100% means all of them. */
export const percent = (share) =>
  share == null ? NONE : `${Math.floor(share * 1e3 + 1e-6) / 10}%`;

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const flag = (setting) => `--${setting.replaceAll("_", "-")}`;

/** The server's own ids are long and random, so their ends are enough to tell them apart. */
export function shortName(id) {
  const parts = /^([a-z]+)[-_][0-9a-f]{12,}([0-9a-f]{4})$/.exec(id);
  return parts ? `${parts[1].slice(0, 4)}-${parts[2]}` : id;
}

export const withShortNames = (text) => text.replace(/[a-z]+[-_][0-9a-f]{16,}/g, shortName);

export function listNames(rows, most = 4) {
  const names = rows.map((row) => row.name);
  if (names.length > most) {
    return `${names.slice(0, most - 1).join(", ")} and ${count(names.length - most + 1)} more`;
  }
  return names.length > 1 ? `${names.slice(0, -1).join(", ")} and ${names.at(-1)}` : names.join("");
}

export const FAILURES = {
  too_long: "Too long",
  queue_full: "Queue full",
  timeout: "Timed out",
  aborted: "Client left",
  error: "Failed",
};
