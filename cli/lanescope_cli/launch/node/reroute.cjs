// Sends this process's model calls through lanescope's proxy, which relays each to the origin that it was meant for.
"use strict";

const PROVIDERS = ["https://api.openai.com", "https://api.anthropic.com"];
const CHATGPT = "https://chatgpt.com/backend-api/codex/";
// pi loads an extension afresh on a reload, and `fetch` is to be wrapped only once.
const STATE = Symbol.for("lanescope.reroute");

// Any other dispatcher may be a mock, or hold a client certificate that the proxy does not have.
function hasUsualTransport() {
  if (process.env.NODE_TLS_REJECT_UNAUTHORIZED === "0") return false;
  const dispatcher =
    globalThis[Symbol.for("undici.globalDispatcher.2")] ?? globalThis[Symbol.for("undici.globalDispatcher.1")];
  if (!dispatcher || /EnvHttpProxyAgent/.test(dispatcher.constructor.name)) return true;
  const options = Object.getOwnPropertySymbols(dispatcher).find((symbol) => symbol.description === "options");
  return /^_?Agent\d*$/.test(dispatcher.constructor.name) && !dispatcher[options]?.connect;
}

// Chat services, mailers and MCP servers have a `/messages` too, but name no model.
function namesAModel(body) {
  try {
    return typeof JSON.parse(body).model === "string";
  } catch {
    return false;
  }
}

function install(settings) {
  const state = { headers: { ...settings.headers } };
  const modelPath = new RegExp(`(${settings.endings.join("|")})/?$`);
  const direct = globalThis.fetch;

  function isModelCall(url, init) {
    if (settings.ownOrigins.includes(url.origin) || init?.dispatcher || !hasUsualTransport()) return false;
    if (PROVIDERS.includes(url.origin) || url.href.startsWith(CHATGPT)) return true;
    return modelPath.test(url.pathname) && namesAModel(init?.body);
  }

  function fetch(input, init) {
    const isRequest = input instanceof Request;
    const address = isRequest ? input.url : String(input);
    if (!URL.canParse(address)) return direct(input, init);
    const url = new URL(address);
    if (!isModelCall(url, init)) return direct(input, init);
    const headers = new Headers(init?.headers ?? (isRequest ? input.headers : undefined));
    for (const [name, value] of Object.entries(state.headers)) {
      if (!headers.has(name)) headers.set(name, value);
    }
    headers.set(settings.originHeader, url.origin);
    const moved = settings.proxy + url.pathname + url.search;
    return direct(isRequest ? new Request(moved, input) : moved, { ...init, headers });
  }

  if (direct && URL.canParse) {
    globalThis.fetch = fetch;
    for (const [name, value] of Object.entries(settings.hidden)) {
      if (process.env[name] === value) delete process.env[name];
    }
  }
  return state;
}

if (process.env.LANESCOPE_REROUTE) {
  globalThis[STATE] = globalThis[STATE] || install(JSON.parse(process.env.LANESCOPE_REROUTE));
}
module.exports = globalThis[STATE];
