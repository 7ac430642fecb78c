// TensorBoard loads this module into the tab's frame and calls render().
export async function render() {
  const runs = await (await fetch("./runs")).json();
  document.documentElement.style.colorScheme = "light dark";
  document.body.style.cssText =
    "margin:0;height:100vh;display:flex;flex-direction:column;font:14px system-ui,sans-serif;background:Canvas";
  const bar = document.createElement("label");
  bar.style.cssText = "padding:8px 16px;border-bottom:1px solid #8884";
  document.body.append(bar);
  if (!runs.length) {
    bar.textContent = "No profsuite run is under this log folder. Make one with: profsuite analyze --config shampoo.yaml";
    return;
  }
  const picker = document.createElement("select");
  picker.append(...runs.map((run) => new Option(run, run)));
  bar.append("Run: ", picker);
  const frame = document.createElement("iframe");
  frame.title = "Report";
  frame.style.cssText = "flex:1;border:0";
  document.body.append(frame);
  const show = () => (frame.src = `./report?run=${encodeURIComponent(picker.value)}`);
  // Back and Forward move the frame through its history, and the picker must follow.
  frame.addEventListener("load", () => {
    picker.value = new URLSearchParams(frame.contentWindow.location.search).get("run") ?? picker.value;
  });
  picker.addEventListener("change", show);
  show();
}
