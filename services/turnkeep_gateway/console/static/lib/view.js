// A keyed virtual DOM. Each render describes the whole page, and only the differences are applied. An element that is
// still described keeps its identity, and with it its focus, scroll position, typed text and any click in progress.
// Strings become text nodes, so user content is never parsed as HTML.

/**
 * An attribute that starts with "on" is an event listener. Two are special: `key` identifies an item among its
 * siblings, and `onmount` is called with a new element once it is in the document. Form controls are uncontrolled:
 * `value`, `checked` and `selected` set only their defaults.
 * @typedef {Record<string, string | number | boolean | null | undefined | ((argument: never) => unknown)>} Attributes
 */
/** @typedef {string | number} Key */
/** @typedef {{ type: string, key?: Key, attributes: Attributes, children: Child[] }} ElementNode */
/** @typedef {(props: never, signal: AbortSignal) => () => ElementNode} Setup */
/** @typedef {{ type: Setup, key?: Key, props: object }} ComponentNode */
/** @typedef {ElementNode | ComponentNode | string} ViewNode */
/** @typedef {ViewNode | false | null | undefined | ChildList} Child */
/** @typedef {Child[]} ChildList */
/** @typedef {(attributes?: Attributes, ...children: Child[]) => ElementNode} ElementFactory */

const SVG_TAG_NAMES = new Set(["svg", "rect", "line"]);

/** An element factory for each tag name: `const { div } = tags`. */
export const tags = /** @type {Record<keyof HTMLElementTagNameMap | "svg" | "rect" | "line", ElementFactory>} */ (
  new Proxy({}, { get: (_, tagName) => defineElement(String(tagName)) })
);

/**
 * @param {string} type
 * @returns {ElementFactory}
 */
function defineElement(type) {
  return ({ key, ...attributes } = {}, ...children) => ({ type, key: /** @type {Key} */ (key), attributes, children });
}

/**
 * Define a component with local state. `setup` runs once for each instance, and returns its render function, whose
 * root tag must not vary. `props` always holds the latest values, and `signal` is aborted when the instance is removed.
 * @template {object} Props
 * @param {(props: Props, signal: AbortSignal) => () => ElementNode} setup
 * @returns {(props: Props, key?: Key) => ComponentNode} A different `key` replaces the instance.
 */
export function defineComponent(setup) {
  return (props, key) => ({ type: setup, key, props });
}

/** @type {(() => void) | undefined} */
let updateRoot;
let isRenderScheduled = false;
/** @type {(() => unknown)[]} */
const mountCallbacks = [];

/**
 * @param {Element} container
 * @param {() => Child} render
 */
export function mountRoot(container, render) {
  const children = new MountedChildren(container);
  container.replaceChildren();
  updateRoot = () => children.update(render());
  renderNow();
}

/** Render after a state change. Event listeners do this implicitly, when they return and when their promise settles. */
export function scheduleRender() {
  if (isRenderScheduled) return;
  isRenderScheduled = true;
  queueMicrotask(renderNow);
}

export function renderNow() {
  isRenderScheduled = false;
  const focusTargets = listFocusTargets();
  updateRoot?.();
  if (document.activeElement === document.body)
    focusTargets.find((element) => element.isConnected)?.focus({ preventScroll: true });
  for (const callback of mountCallbacks.splice(0)) callback();
}

/** Return the focused element, then the ancestors that take the focus if that element is removed. */
function listFocusTargets() {
  const targets = [];
  for (let element = document.activeElement; element; element = element.parentElement)
    if (element instanceof HTMLElement && element.matches(":focus, [tabindex]")) targets.push(element);
  return targets;
}

/**
 * Yield each node with an id that is stable across renders: its key, or else its index, within each enclosing array.
 * @param {Child} child
 * @param {string} id
 * @returns {Generator<[string, ViewNode]>}
 */
function* flattenChildren(child, id) {
  if (Array.isArray(child)) {
    for (const [index, item] of child.entries()) {
      const key = item && typeof item === "object" && "key" in item ? item.key : undefined;
      yield* flattenChildren(item, `${id}/${key === undefined ? index : JSON.stringify([key])}`);
    }
  } else if (child) yield [id, child];
}

class MountedChildren {
  /** @type {Map<string, MountedNode>} */
  #nodesById = new Map();
  #parent;

  /** @param {Element} parent */
  constructor(parent) {
    this.#parent = parent;
  }

  /** @param {Child} children */
  update(children) {
    const previousNodes = this.#nodesById;
    this.#nodesById = new Map();
    for (const [id, viewNode] of new Map(flattenChildren(children, ""))) {
      let node = previousNodes.get(id);
      if (node?.type === getType(viewNode)) previousNodes.delete(id);
      else node = new MountedNode(viewNode);
      node.update(viewNode);
      this.#nodesById.set(id, node);
    }
    for (const node of previousNodes.values()) {
      node.dispose();
      node.domNode.remove();
    }
    let nextDomNode = this.#parent.firstChild;
    for (const { domNode } of this.#nodesById.values()) {
      if (domNode === nextDomNode) nextDomNode = domNode.nextSibling;
      else this.#parent.insertBefore(domNode, nextDomNode);
    }
  }

  dispose() {
    for (const node of this.#nodesById.values()) node.dispose();
  }
}

/** @param {ViewNode} viewNode */
const getType = (viewNode) => (typeof viewNode === "string" ? "#text" : viewNode.type);

class MountedNode {
  /** @type {{ props: object, render: () => ElementNode, controller: AbortController } | undefined} */
  #instance;
  /** @type {MountedChildren | undefined} */
  #children;
  /** @type {Attributes} */
  #attributes = {};
  /** @type {Element | Text} */
  domNode = document.createTextNode("");

  /** @param {ViewNode} viewNode */
  constructor(viewNode) {
    this.type = getType(viewNode);
  }

  /** @param {ViewNode} viewNode */
  update(viewNode) {
    if (typeof viewNode !== "string") this.#updateElement("props" in viewNode ? this.#render(viewNode) : viewNode);
    else if (this.domNode.nodeValue !== viewNode) this.domNode.nodeValue = viewNode;
  }

  dispose() {
    this.#instance?.controller.abort();
    this.#children?.dispose();
  }

  /**
   * Implements `EventListener`, so that a listener can change without being registered again.
   * @param {Event} event
   */
  async handleEvent(event) {
    const listener = this.#attributes[`on${event.type}`];
    if (typeof listener !== "function") return;
    const result = listener(/** @type {never} */ (event));
    scheduleRender();
    if (result instanceof Promise) await result.finally(scheduleRender);
  }

  /** @param {ComponentNode} componentNode */
  #render({ type: setup, props }) {
    if (!this.#instance) {
      const controller = new AbortController();
      this.#instance = { props, controller, render: setup(/** @type {never} */ (props), controller.signal) };
    }
    Object.assign(this.#instance.props, props);
    return this.#instance.render();
  }

  /** @param {ElementNode} elementNode */
  #updateElement({ type, attributes, children }) {
    const element = this.domNode instanceof Element ? this.domNode : this.#createElement(type, attributes);
    for (const name of Object.keys({ ...this.#attributes, ...attributes })) {
      const value = attributes[name];
      if (value === this.#attributes[name]) continue;
      if (name.startsWith("on")) element.addEventListener(name.slice("on".length), this);
      else if (value === undefined || value === null || value === false) element.removeAttribute(name);
      else element.setAttribute(name, value === true ? "" : String(value));
    }
    this.#attributes = attributes;
    this.#children?.update(children);
  }

  /**
   * @param {string} tagName
   * @param {Attributes} attributes
   */
  #createElement(tagName, { onmount }) {
    const element = SVG_TAG_NAMES.has(tagName)
      ? document.createElementNS("http://www.w3.org/2000/svg", tagName)
      : document.createElement(tagName);
    this.domNode = element;
    this.#children = new MountedChildren(element);
    if (typeof onmount === "function") mountCallbacks.push(() => onmount(/** @type {never} */ (element)));
    return element;
  }
}
