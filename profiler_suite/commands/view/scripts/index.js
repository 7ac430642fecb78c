// The profsuite tab. TensorBoard loads this module into a frame and calls render().
const RUN_KEY = "p.profsuite.run"; // TensorBoard keeps such keys when it rewrites the address
const POLL_MS = 3000;

const make = (tag, properties, style = "") => Object.assign(document.createElement(tag), properties, { style });
const runInAddress = () => new URLSearchParams(parent.location.hash.slice(1)).get(RUN_KEY);

function addressOf(run) {
  const others = parent.location.hash.split("&").filter((part) => !part.startsWith(`${RUN_KEY}=`));
  const address = new URL(parent.location.href);
  address.hash = [...others, `${RUN_KEY}=${encodeURIComponent(run)}`].join("&");
  return address.href;
}

// A report follows the system's theme, but here it must follow TensorBoard's switch.
function setTheme(page) {
  const isDark = parent.document.body.classList.contains("dark-mode");
  page.documentElement.style.colorScheme = isDark ? "dark" : "light";
  for (const { media } of [...page.styleSheets].flatMap((sheet) => [...sheet.cssRules])) {
    // Either condition holds whatever the system prefers, or never, and either is found again at the next switch.
    if (media?.mediaText.includes("prefers-color-scheme"))
      media.mediaText = `${isDark ? "" : "not "}(prefers-color-scheme)`;
  }
  page.defaultView.dispatchEvent(new Event("themechange"));
}

async function ask(route) {
  const response = await fetch(route);
  if (!response.ok) throw new Error(response.statusText);
  return response.text();
}

// A text that changes when the run is replaced.
const versionOf = (run) => ask(`./version?run=${encodeURIComponent(run)}`).catch(() => null);

export async function render() {
  const picker = make("select", { onchange: () => parent.location.assign(addressOf(picker.value)) }, "max-width:70vw");
  const label = make("label", { textContent: "Run: " });
  const news = make("span", { role: "status" }, "margin-left:16px");
  const bar = make("div", {}, "padding:8px 16px;border-bottom:1px solid #8884");
  const message = make("p", { id: "message", role: "status", textContent: "Loading…" }, "margin:16px");
  let frame = make("iframe", { hidden: true });
  let runs, shown, version;
  label.append(picker);
  bar.append(label, news);
  document.body.style =
    "margin:0;height:100vh;display:flex;flex-direction:column;font:14px system-ui;background:Canvas";
  document.body.append(bar, message, frame);

  const followTheme = () =>
    [document, frame.contentDocument].forEach((page) => page?.documentElement && setTheme(page));
  new MutationObserver(followTheme).observe(parent.document.body, { attributeFilter: ["class"] });
  followTheme();

  function say(text) {
    Object.assign(message, { textContent: text, hidden: !text });
  }

  function show(run) {
    [shown, version, picker.value] = [run, versionOf(run), run];
    if (news.firstElementChild?.textContent === run) news.replaceChildren();
    say(`Loading ${run}…`);
    // A new frame, since a second page in the old one would be a second entry in the history.
    const src = `./report?run=${encodeURIComponent(run)}`;
    const next = make("iframe", { title: "Report", src }, "flex:1;border:0;visibility:hidden");
    next.onload = () => {
      const page = next.contentDocument;
      followTheme();
      if (page?.contentType === "text/html") next.style.visibility = "";
      const problem = page?.body.textContent ?? "TensorBoard does not answer";
      say(next.style.visibility ? `${run} cannot be read: ${problem}.` : "");
    };
    frame.replaceWith(next);
    frame = next;
  }

  function followAddress() {
    if (!runs) return;
    if (!runInAddress() && runs.length)
      parent.history.replaceState(parent.history.state, "", addressOf(shown ?? runs[0]));
    const run = runInAddress();
    if (!run) say("No run is under this log folder yet. Make one with: profsuite analyze --config shampoo.yaml");
    else if (run !== shown) show(run);
  }

  function list(found) {
    if (runs && found.join("\n") === runs.join("\n")) return;
    const added = runs && found.find((run) => !runs.includes(run));
    runs = found;
    picker.replaceChildren(...runs.map((run) => new Option(run, run)));
    picker.value = shown;
    if (!added) return;
    news.replaceChildren(
      "New run: ",
      make("button", { textContent: added, onclick: () => parent.location.assign(addressOf(added)) }),
    );
  }

  async function poll() {
    try {
      if (runs && (document.hidden || !innerWidth)) return; // another tab is in front
      list(JSON.parse(await ask("./runs")));
      if (!news.firstElementChild) news.replaceChildren();
      followAddress();
      const run = shown;
      if (run && (await version) !== (await versionOf(run)) && run === shown) show(run);
    } catch {
      news.replaceChildren("TensorBoard does not answer. Is profsuite view still running?");
    } finally {
      setTimeout(poll, POLL_MS);
    }
  }

  parent.addEventListener("hashchange", followAddress);
  await poll();
}
