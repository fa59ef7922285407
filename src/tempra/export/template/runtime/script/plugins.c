/* Plugins from shared libraries, which follow tempra_plugin.h. */
#include <dlfcn.h>

#include "script.h"

typedef const TempraPlugin *const *ListPlugins(void);

static bool is_named(const TempraPlugin *plugin, const TempraPluginNode *node) {
    return plugin->abi == TEMPRA_PLUGIN_ABI && plugin->name && plugin->enqueue &&
           strcmp(plugin->name, node->name) == 0 &&
           strcmp(plugin->version ? plugin->version : "1", node->version) == 0 &&
           strcmp(plugin->name_space ? plugin->name_space : "", node->name_space) == 0 &&
           plugin->devices & (node->is_on_host ? TEMPRA_CPU : TEMPRA_CUDA);
}

static const TempraPlugin *find_plugin(void *const *libraries, const TempraPluginNode *node) {
    for (; *libraries; libraries++) {
        ListPlugins *list;
        *(void **)&list = dlsym(*libraries, "tempra_plugins");
        for (const TempraPlugin *const *each = list ? list() : NULL; each && *each; each++)
            if (is_named(*each, node)) return *each;
    }
    return NULL;
}

bool tempra_load_plugins(TempraEngine *engine, const char *const *paths, TempraError *error) {
    const TempraProgram *program = engine->program;
    int32_t count = 0;
    while (paths && paths[count]) count++;
    TRY(engine->libraries = tempra_calloc(error, count + 1, sizeof(void *)));
    TRY(engine->plugins = tempra_calloc(error, program->plugin_count, sizeof(TempraPlugin *)));
    for (int32_t n = 0; n < count; n++) {
        if (!(engine->libraries[n] = dlopen(paths[n], RTLD_NOW | RTLD_LOCAL)))
            return tempra_fail(error, TEMPRA_ERROR_PLUGIN, "cannot load the library: %s",
                               dlerror());
    }
    for (int32_t n = 0; n < program->plugin_count; n++) {
        const TempraPluginNode *node = &program->plugins[n];
        if (!(engine->plugins[n] = find_plugin(engine->libraries, node))) {
            return tempra_fail(error, TEMPRA_ERROR_PLUGIN,
                               "%s: no library has plugin '%s' (version '%s', namespace '%s')\n"
                               "  give its path in TempraOptions.plugins",
                               node->node, node->name, node->version, node->name_space);
        }
    }
    return true;
}

void tempra_unload_plugins(TempraEngine *engine) {
    for (void **library = engine->libraries; library && *library; library++) dlclose(*library);
    free(engine->libraries);
    free(engine->plugins);
}

static bool check(TempraContext *context, int32_t number, const char *function, const char *reply) {
    return !reply ||
           tempra_fail(&context->error, TEMPRA_ERROR_PLUGIN, "%s: the plugin's %s failed: %s",
                       context->program->plugins[number].node, function, reply);
}

bool tempra_create_plugins(TempraContext *context) {
    int32_t count = context->program->plugin_count;
    TRY(context->plugin_states = tempra_calloc(&context->error, count, sizeof(void *)));
    for (int32_t n = 0; n < count; context->plugins_created = ++n) {
        const TempraPluginNode *node = &context->program->plugins[n];
        const TempraPlugin *plugin = context->engine->plugins[n];
        if (!plugin->create) continue;
        void **state = &context->plugin_states[n];
        TRY(check(context, n, "create", plugin->create(node->fields, node->field_count, state)));
    }
    return true;
}

void tempra_destroy_plugins(TempraContext *context) {
    for (int32_t n = 0; n < context->plugins_created; n++) {
        const TempraPlugin *plugin = context->engine->plugins[n];
        if (plugin->destroy) plugin->destroy(context->plugin_states[n]);
    }
    free(context->plugin_states);
}

/* The build has already refused the types and ranks that plugins cannot take. */
static TempraTensor described(const TempraValue *value) {
    static const int32_t CODES[] = {
        [TEMPRA_TYPE_FLOAT32] = TEMPRA_FLOAT,     [TEMPRA_TYPE_FLOAT16] = TEMPRA_HALF,
        [TEMPRA_TYPE_INT8] = TEMPRA_INT8,         [TEMPRA_TYPE_INT32] = TEMPRA_INT32,
        [TEMPRA_TYPE_BOOL] = TEMPRA_BOOL,         [TEMPRA_TYPE_UINT8] = TEMPRA_UINT8,
        [TEMPRA_TYPE_FLOAT8_E4M3FN] = TEMPRA_FP8, [TEMPRA_TYPE_BFLOAT16] = TEMPRA_BF16,
        [TEMPRA_TYPE_INT64] = TEMPRA_INT64,       [TEMPRA_TYPE_INT4] = TEMPRA_INT4,
        [TEMPRA_TYPE_FLOAT4_E2M1FN] = TEMPRA_FP4, [TEMPRA_TYPE_FLOAT8_E8M0FNU] = TEMPRA_E8M0,
    };
    TempraTensor tensor = {.rank = value->rank, .type = CODES[value->type]};
    for (int32_t axis = 0; axis < value->rank; axis++) tensor.shape[axis] = value->shape[axis];
    return tensor;
}

typedef struct {
    int32_t number;
    const int32_t *slots;
    TempraTensors tensors;
    TempraTensor *all; /* the inputs, then the outputs */
    int64_t workspace_bytes;
} Call;

static bool enqueue(TempraContext *context, const Call *call, void *workspace) {
    bool is_on_host = context->program->plugins[call->number].is_on_host;
    const char *reply = context->engine->plugins[call->number]->enqueue(
        context->plugin_states[call->number], &call->tensors, workspace,
        is_on_host ? TEMPRA_CPU : TEMPRA_CUDA, is_on_host ? NULL : context->stream);
    return check(context, call->number, "enqueue", reply);
}

static bool call_in_place(TempraContext *context, const Call *call) {
    for (int32_t n = 0; n < call->tensors.input_count + call->tensors.output_count; n++)
        call->all[n].data = context->slots[call->slots[n]]->address;
    TempraValue *workspace = tempra_empty(context, TEMPRA_TYPE_UINT8, 1, &call->workspace_bytes);
    bool is_done = workspace && enqueue(context, call, workspace->address);
    tempra_drop(context, workspace);
    return is_done;
}

/* A plugin that works on the host, in an engine on a GPU, has its tensors copied both ways. */
static bool call_on_copies(TempraContext *context, const Call *call, void **workspace) {
    int32_t inputs = call->tensors.input_count, count = inputs + call->tensors.output_count;
    TRY(*workspace = tempra_calloc(&context->error, call->workspace_bytes, 1));
    for (int32_t n = 0; n < count; n++) {
        const TempraValue *value = context->slots[call->slots[n]];
        TRY(call->all[n].data = tempra_calloc(&context->error, value->bytes, 1));
        if (n < inputs) TRY(tempra_copy(context, call->all[n].data, value->address, value->bytes));
    }
    TRY(tempra_wait(context) && enqueue(context, call, *workspace));
    for (int32_t n = inputs; n < count; n++) {
        const TempraValue *value = context->slots[call->slots[n]];
        TRY(tempra_copy(context, value->address, call->all[n].data, value->bytes));
    }
    return tempra_wait(context);
}

bool tempra_call_plugin(TempraContext *context, int32_t number, const int32_t *slots,
                        int32_t input_count, int32_t output_count) {
    int32_t count = input_count + output_count;
    TempraTensor all[count];
    for (int32_t n = 0; n < count; n++) all[n] = described(context->slots[slots[n]]);
    Call call = {number, slots, {all, all + input_count, input_count, output_count}, all, 0};
    const TempraPlugin *plugin = context->engine->plugins[number];
    if (plugin->workspace_size)
        call.workspace_bytes =
            plugin->workspace_size(context->plugin_states[number], &call.tensors);
    if (context->driver->is_host || !context->program->plugins[number].is_on_host)
        return call_in_place(context, &call);

    void *workspace = NULL;
    bool is_done = call_on_copies(context, &call, &workspace);
    for (int32_t n = 0; n < count; n++) free(all[n].data);
    free(workspace);
    return is_done;
}
