// Run a model with nine outputs of mixed types: blocking, through futures, and into a vector of the
// caller's own. CMakeLists.txt says how to build it.
#include <cmath>
#include <iomanip>
#include <iostream>

#include "tempra.hpp"
#include "tempra_model_nine.h"

constexpr int64_t FEATURES = 16, CLASSES = 4;

std::vector<float> features_for(int64_t batch) {
    std::vector<float> features(batch * FEATURES);
    for (size_t n = 0; n < features.size(); n++) features[n] = std::sin(float(n * n));
    return features;
}

void print(const auto &numbers) {
    for (auto number : numbers) std::cout << ' ' << +number;
    std::cout << '\n';
}

int main(int argc, char **argv) try {
    tempra::Engine engine(tempra_model_nine(), argc > 1 ? argv[1] : "nine/weights.bin");
    tempra::Context context(engine);

    std::cout << "Blocking, on " << engine.device() << ", by index:\n";
    auto features = features_for(2);
    context.set_input("features", features, {2, FEATURES});
    context.run();
    for (int index = 0; const TempraPort &port : engine.outputs()) {
        std::cout << "  " << index << ' ' << std::left << std::setw(12) << port.name
                  << tempra_type_name(port.type) << port.shape_text << ", "
                  << context.output(index).size_bytes() << " bytes\n";
        index++;
    }

    std::cout << "Two contexts at once, by name:\n";
    tempra::Context other(engine);
    auto more = features_for(5);
    other.set_input("features", more, {5, FEATURES});
    auto first = context.run_async(), second = other.run_async();
    first.get();
    second.get();
    for (auto *each : {&context, &other}) {
        std::cout << "  best =";
        print(each->output("best").as<int64_t>());
    }

    std::cout << "Into the caller's own memory:\n  percent =";
    std::vector<uint8_t> percent(context.infer_output("percent").shape()[0] * CLASSES);
    context.set_output("percent", percent);
    context.run();
    print(percent);

    try {
        auto too_many = features_for(9);
        other.set_input("features", too_many, {9, FEATURES});
        other.run_async().get();
    } catch (const tempra::Error &error) {
        std::cout << "A batch beyond the profile is an error:\n  " << error.what() << '\n';
    }
} catch (const tempra::Error &error) {
    std::cerr << error.what() << '\n';
    return 1;
}
