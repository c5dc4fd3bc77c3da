// What the user can set: the system prompt, sampling and the theme.

/** @typedef {{system: string, sampling: Record<string, number>}} Settings */

const THEME_ITEM = "hone-theme";

const form = document.querySelector("#settings");
const disclosure = document.querySelector("#show-settings");
const themeButton = document.querySelector("#theme");
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

/** @returns {void} */
export function setUpSettings() {
  disclosure.addEventListener("click", () => showForm(form.hidden));
  form.addEventListener("input", () => showCount(filledFields().length));
  form.addEventListener("reset", () => showCount(0));
  form.addEventListener("keydown", (event) => {
    if (event.key !== "Escape") return;
    showForm(false);
    disclosure.focus();
  });
  showCount(filledFields().length);
}

/**
 * Blank fields are left out, so that the model's defaults apply.
 * @returns {Settings | null} null if a field is invalid, after pointing the user to it
 */
export function readSettings() {
  if (!form.checkValidity()) {
    showForm(true);
    form.reportValidity();
    return null;
  }
  const { system = "", ...numbers } = Object.fromEntries(filledFields());
  return { system, sampling: Object.fromEntries(Object.entries(numbers).map(([name, text]) => [name, Number(text)])) };
}

/** @returns {[string, string][]} */
function filledFields() {
  return [...new FormData(form)].filter(([, text]) => text.trim() !== "");
}

/** @param {boolean} shown @returns {void} */
function showForm(shown) {
  form.hidden = !shown;
  disclosure.setAttribute("aria-expanded", String(shown));
  if (shown) form.elements[0].focus();
}

/** @param {number} count @returns {void} */
function showCount(count) {
  document.querySelector("#settings-count").textContent = count ? String(count) : "";
}

/** @returns {void} */
export function setUpTheme() {
  const root = document.documentElement;
  try {
    root.dataset.theme = localStorage.getItem(THEME_ITEM) ?? "system";
  } catch {
    root.dataset.theme = "system";
  }
  themeButton.addEventListener("click", () => {
    const dark = !isDark();
    // Toggling back to the system's theme follows the system again.
    root.dataset.theme = dark === systemIsDark.matches ? "system" : dark ? "dark" : "light";
    showTheme();
    try {
      localStorage.setItem(THEME_ITEM, root.dataset.theme);
    } catch {
      // Storage is blocked, so the choice lasts until the next reload.
    }
  });
  systemIsDark.addEventListener("change", showTheme);
  showTheme();
}

/** @returns {boolean} */
function isDark() {
  const { theme } = document.documentElement.dataset;
  return theme === "system" ? systemIsDark.matches : theme === "dark";
}

/** @returns {void} */
function showTheme() {
  themeButton.setAttribute("aria-pressed", String(isDark()));
}
