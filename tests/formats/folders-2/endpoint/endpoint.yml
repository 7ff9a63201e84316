$schema: https://azuremlschemas.azureedge.net/latest/managedOnlineEndpoint.schema.json
name: tagger
auth_mode: key
