// A real OpenID Connect issuer on loopback, with its own login and consent pages. It prints its URL, and then reads the
// gateway's from standard input. Anybody may log in, and their groups are in PEOPLE.

import { generateKeyPairSync } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { createInterface } from "node:readline";
import Provider from "oidc-provider";

const PEOPLE = { alice: ["staff"], sue: ["staff", "security"] };
const RESOURCE = "urn:example:toolway";

const server = createServer().listen(0, "127.0.0.1");
await once(server, "listening");
const url = `http://127.0.0.1:${server.address().port}`;
console.log(url);
const [gateway] = await once(createInterface({ input: process.stdin }), "line");

const key = generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey.export({ format: "jwk" });
const provider = new Provider(url, {
  jwks: { keys: [key] },
  cookies: { keys: ["only-for-tests"] },
  clients: [
    { client_id: "dashboard", client_secret: "a secret: with+odd/characters", redirect_uris: [`${gateway}/dashboard/callback`] },
    { client_id: "app", token_endpoint_auth_method: "none", redirect_uris: [`${gateway}/health`] },
  ],
  pkce: { required: () => true },
  claims: { openid: ["sub"], groups: ["groups"] },
  findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, groups: PEOPLE[sub] ?? [] }) }),
  extraTokenClaims: (_, token) => ({ groups: PEOPLE[token.accountId] ?? [] }),
  features: {
    resourceIndicators: {
      useGrantedResource: () => true,
      getResourceServerInfo: (_, resource) => ({ scope: "chat", audience: resource === RESOURCE ? "toolway" : resource, accessTokenFormat: "jwt" }),
    },
  },
});
server.on("request", provider.callback());
console.log("ready");
