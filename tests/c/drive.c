/* Follows the commands in its arguments. Each prints its code, and logits and losses are appended to out.bin. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

static int32_t tokens[4096];
static float logits[CASTIRON_VOCAB];

static int read_tokens(char *text) {
    int count = 0;
    for (char *word = strtok(text, ","); word; word = strtok(NULL, ","))
        tokens[count++] = atoi(word);
    return count;
}

int main(int argc, char **argv) {
    castiron_model *models[2] = {NULL, NULL}, **model = models;
    FILE *out = fopen("out.bin", "wb");
    for (int index = 1; index < argc; index++) {
        char *value = strchr(argv[index], '=');
        *value++ = 0;
        int code = 0, floats = 0;
#define IS(name) (strcmp(argv[index], name) == 0)
        if (IS("use"))
            model = models + atoi(value);
        else if (IS("open")) {
            castiron_close(*model);
            code = castiron_try_open(value, 2 + (int)(model - models), model);
            if (code && (*model || castiron_open(value, 1)))
                return 1;
        } else if (IS("feed") || IS("skip")) {
            code = castiron_feed(*model, tokens, read_tokens(value), IS("feed") ? logits : NULL);
            floats = IS("feed") * CASTIRON_VOCAB;
        } else if (IS("reset"))
            castiron_reset(*model);
        else if (IS("save"))
            code = castiron_save(*model, value);
        else if (IS("gain") || IS("spoil")) {
            float *gain = (float *)((char *)castiron_arena(*model) + castiron_layers[1].ln2_gamma);
            gain[0] = IS("spoil") ? strtof("nan", NULL) : gain[0];
            memcpy(logits, gain, sizeof(float) * (floats = atoi(value)));
        }
#ifdef TRAIN
        else if (IS("step"))
            code = castiron_train_step(*model, tokens, read_tokens(value), 0.05f, logits), floats = 1;
        else if (IS("zero"))
            code = castiron_zero_gradients(*model);
        else if (IS("backward")) {
            int count = read_tokens(value) - 1; /* The first number counts the step's predicted tokens. */
            code = castiron_backward(*model, tokens + 1, count, tokens[0], NULL);
        } else if (IS("update"))
            code = castiron_update(*model, strtof(value, NULL));
        else if (IS("forward"))
            code = castiron_forward(*model, tokens, read_tokens(value), logits), floats = 1;
        else if (IS("gradient")) {
            char *gradient = (char *)castiron_arena(*model) + castiron_layer_gradients[1].ln2_gamma;
            memcpy(logits, gradient, sizeof(float) * (floats = atoi(value)));
        }
#endif
        else
            return 2;
        fwrite(logits, sizeof(float), code ? 0 : floats, out);
        printf("%d\n", code);
    }
    castiron_close(models[0]);
    castiron_close(models[1]);
    return fclose(out);
}
