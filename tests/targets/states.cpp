// Threads that each continue one prompt of the model DECODER, in a copy of its state.
#include <cassert>
#include <iostream>
#include <thread>

#include "tempra.hpp"
#include "tempra_model_case.h"

constexpr int64_t CAPACITY = 90, PROMPT = 5, WORDS = 50;

// The scores after more tokens, each of which depends on its position alone.
std::vector<float> fill(tempra::Context &context, tempra::State &state, int64_t length) {
    context.set_state(state);
    std::vector<int64_t> token(1);
    while (state.length() < length) {
        token[0] = state.length() * 7 % WORDS;
        context.set_input("token", token, {1, 1});
        context.run();
    }
    auto scores = context.output("y").as<float>();
    return {scores.begin(), scores.end()};
}

void converse(tempra::Context context, tempra::State state, std::vector<float> expected) {
    assert(fill(context, state, CAPACITY) == expected);
    try {
        fill(context, state, CAPACITY + 1);
        assert(false);
    } catch (const tempra::Error &error) {
        assert(error.status == TEMPRA_ERROR_SHAPE && state.length() == CAPACITY);
    }
    state.truncate(CAPACITY / 2);
    assert(fill(context, state, CAPACITY) == expected);
    state.reset();
    assert(fill(context, state, CAPACITY) == expected);
}

int main() {
    std::vector<std::thread> threads;
    {
        tempra::Engine engine(tempra_model_case(), "weights.bin");
        tempra::Context context(engine);
        tempra::State whole(engine, CAPACITY), prompt(engine, CAPACITY);
        auto expected = fill(context, whole, CAPACITY);
        fill(context, prompt, PROMPT);
        for (int n = 0; n < 3; n++)
            threads.emplace_back(converse, tempra::Context(engine), prompt.copy(), expected);
    }
    for (auto &thread : threads) thread.join();
    std::cout << "done\n";
}
