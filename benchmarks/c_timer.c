/* Does one piece of work for each byte of input, and prints its seconds. Arguments: weights, threads, prompt, new. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "model.h"

static int32_t tokens[CASTIRON_CONTEXT];
static float logits[CASTIRON_VOCAB];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static double work(castiron_model *model, int prompt, int new_tokens) {
    castiron_reset(model);
    double start = now();
#ifdef TRAIN
    int failed = castiron_train_step(model, tokens, prompt, 1e-4f, NULL);
#else
    int failed = castiron_feed(model, tokens, prompt, logits);
#endif
    start = new_tokens ? now() : start;
    while (new_tokens--) {
        int32_t best = 0;
        float score = logits[0];
        for (int32_t token = 1; token < CASTIRON_VOCAB; token++)
            if (logits[token] > score)
                score = logits[best = token];
        failed |= castiron_feed(model, &best, 1, logits);
    }
    if (failed)
        exit(1);
    return now() - start;
}

int main(int argc, char **argv) {
    if (argc != 5)
        return 2;
    castiron_model *model = castiron_open(argv[1], atoi(argv[2]));
    for (int index = 0; index < CASTIRON_CONTEXT; index++)
        tokens[index] = rand() % CASTIRON_VOCAB;
    while (getchar() != EOF) {
        printf("%f\n", work(model, atoi(argv[3]), atoi(argv[4])));
        fflush(stdout);
    }
    castiron_close(model);
    return 0;
}
