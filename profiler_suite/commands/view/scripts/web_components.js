// Gives the PyTorch Profiler tab's trace viewer the three withdrawn browser features that it uses:
// version 0 of custom elements, version 0 of shadow roots, and HTML imports.
(() => {
  const prototypes = new Map(); // by element name
  const isAttached = new WeakMap(); // has each upgraded element
  const tree = (root) => [root, ...(root.querySelectorAll?.("*") ?? [])];

  function upgrade(element) {
    const prototype = prototypes.get(element.getAttribute?.("is") ?? element.localName);
    if (!prototype || isAttached.has(element)) return;
    isAttached.set(element, false);
    Object.setPrototypeOf(element, prototype);
    element.createdCallback?.();
  }

  // What a template holds stays inert until it is copied into the page.
  function upgradeTree(root) {
    if (root.ownerDocument === document) tree(root).forEach(upgrade);
    return root;
  }

  function noteChanges(records) {
    for (const element of records.flatMap((record) => [...record.addedNodes, ...record.removedNodes]).flatMap(tree)) {
      upgrade(element);
      if (isAttached.get(element) !== !element.isConnected) continue;
      isAttached.set(element, element.isConnected);
      element[element.isConnected ? "attachedCallback" : "detachedCallback"]?.();
    }
  }
  const observer = new MutationObserver(noteChanges);
  observer.observe(document, { childList: true, subtree: true });

  const { createElement, importNode } = Document.prototype;
  document.importNode = (node, deep) => upgradeTree(importNode.call(document, node, deep));
  document.createElement = (tag, is) => {
    const element = createElement.call(document, tag === "overlay" ? "div" : tag); // a div may have a shadow root
    if (typeof is === "string") element.setAttribute("is", is);
    return upgradeTree(element);
  };
  for (const method of ["setAttribute", "removeAttribute"]) {
    const change = Element.prototype[method];
    Element.prototype[method] = function (name, ...value) {
      const before = this.getAttribute(name);
      change.call(this, name, ...value);
      const after = this.getAttribute(name);
      if (after !== before && isAttached.has(this)) this.attributeChangedCallback?.(name, before, after);
    };
  }

  let imported;
  document.registerElement = (name, { prototype, extends: tag }) => {
    prototypes.set(name, prototype);
    imported.querySelectorAll(name).forEach(upgrade);
    function Custom() {
      return tag ? document.createElement(tag, name) : document.createElement(name);
    }
    return Object.assign(Custom, { prototype });
  };
  // With this object present, the viewer's Polymer builds its elements without shadow roots.
  window.CustomElements = {
    upgrade,
    takeRecords: () => noteChanges(observer.takeRecords()),
    instanceof: (element, type) => element instanceof type,
  };

  // The viewer expects these of any script that stands in for shadow roots.
  window.wrap = window.unwrap = (node) => node;
  Object.defineProperty(Event.prototype, "path", { get: Event.prototype.composedPath });

  // Only the viewer's dialogs have one. It marks the place of their children with <content>, which is now <slot>.
  Element.prototype.createShadowRoot = function () {
    const root = this.attachShadow({ mode: "open" });
    queueMicrotask(() => root.querySelector("content")?.replaceWith(document.createElement("slot")));
    return root;
  };

  addEventListener("DOMContentLoaded", async () => {
    try {
      const response = await fetch(document.querySelector("link[rel=import]").href);
      imported = new DOMParser().parseFromString(await response.text(), "text/html");
      for (const style of imported.querySelectorAll("style")) document.head.append(style.cloneNode(true));
      for (const script of imported.querySelectorAll("script")) {
        document._currentScript = script;
        document.head.append(Object.assign(document.createElement("script"), { text: script.text }));
      }
      if (!prototypes.has("tr-ui-timeline-view")) throw new Error("its script failed");
      document.dispatchEvent(new Event("WebComponentsReady", { bubbles: true }));
    } catch (error) {
      document.body.textContent = `The trace viewer did not start (${error}). Open the trace in Perfetto instead.`;
    }
  });
})();
