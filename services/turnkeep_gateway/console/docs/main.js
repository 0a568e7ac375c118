// A null `validatorUrl` stops Swagger UI from sending the document's URL to validator.swagger.io.
globalThis.SwaggerUIBundle({ url: "openapi.json", dom_id: "#swagger-ui", deepLinking: true, validatorUrl: null });
